import os
import re
import runpy
import shlex
from pathlib import Path

import pytest

import volproc
from volproc.cli import build_parser
from volproc.simulate.nerve import simulate_nerve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language=r"\w*"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "__docs__"})


def test_commands_parse():
    text = "\n".join(block for page in PAGES for block in blocks(page)).replace("\\\n", " ")
    commands = re.findall(r"^(?:srun )?volproc ([a-z]+ ?.*)", text, re.M)
    assert len(commands) > 20
    for command in commands:
        words = shlex.split(command, comments=True)
        build_parser(words[:1]).parse_args(words)


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_is_current():
    script = runpy.run_path(os.fspath(ROOT / "docs" / "make_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"]()


def test_the_blebs_pipeline_file_gives_the_defaults():
    nerve = simulate_nerve(shape=(16, 128, 192), blebs_per_mvox=100, seed=1).image
    plain = volproc.run("blebs", nerve, model="starter")
    assert plain.count > 0
    assert volproc.run(ROOT / "pipelines" / "blebs.toml", nerve).table.equals(plain.table)
