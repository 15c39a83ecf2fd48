"""Writes reference.md from the source: python docs/make_reference.py."""

import argparse
import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import volproc
from volproc.api.each import Collection
from volproc.cli import COMMANDS, build_parser
from volproc.engine.compute import Compute
from volproc.ops.result import Result, Volume
from volproc.recipes import RECIPES, recipe_module

PAGE = Path(__file__).with_name("reference.md")


def cell(text: object) -> str:
    return " ".join(str(text or "").split()).replace("|", "\\|")


def commands() -> Iterator[str]:
    (choices,) = (a for a in build_parser(list(COMMANDS))._actions if a.dest == "command")
    shared: dict[str, list[argparse.Action]] = {}
    for name, parser in choices.choices.items():
        groups = parser._action_groups
        own = [a for group in groups[:2] for a in group._group_actions]
        arguments = " ".join(spelling(a) for a in own if not a.option_strings or a.required)
        usage = f"volproc {name} {arguments}".strip()
        yield f"### volproc {name}\n\n`{usage}`: {COMMANDS[name]}.\n"
        yield from options([a for a in own if a.dest not in ("help", "json")])
        for group in groups[2:]:
            if len(group._group_actions) > len(shared.get(group.title, [])):
                shared[group.title] = group._group_actions
        if groups[2:]:
            yield f"Also the options for {' and '.join(group.title for group in groups[2:])}.\n"
    for title, actions in shared.items():
        yield f"### Options for {title}\n"
        yield from options(actions)


def spelling(action: argparse.Action) -> str:
    value = action.metavar or "|".join(map(str, action.choices or [action.dest.upper()]))
    value = " ".join(value) if isinstance(value, tuple) else value
    value = {0: "", "?": f"[{value}]", "+": f"{value}..."}.get(action.nargs, value)
    return " ".join([*action.option_strings[:1], value]).strip()


def options(actions: list[argparse.Action]) -> Iterator[str]:
    if actions:
        rows = (f"| `{cell(spelling(a))}` | {cell(a.help).replace('%%', '%')} |" for a in actions)
        yield "\n".join(["| argument | meaning |\n|---|---|", *rows, ""])


def fields(kind: type) -> str:
    """A table of a dataclass's fields, each with the text that follows it in the source."""
    notes = {}
    for base in reversed(kind.__mro__[:-1]):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for field, note in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr):
                notes[field.target.id] = note.value.value
    rows = ["| name | default | meaning |\n|---|---|---|"]
    for field in dataclasses.fields(kind):
        unset = field.default is None or field.default is dataclasses.MISSING
        default = "" if unset else f"`{field.default!r}`"
        rows.append(f"| `{field.name}` | {default} | {cell(notes.get(field.name))} |")
    return "\n".join([*rows, ""])


def parameters() -> Iterator[str]:
    for recipe in RECIPES:
        module = recipe_module(recipe)
        yield f"### run {recipe}\n\n{fields(module.Parameters)}"
        if getattr(module, "NEEDS_MODEL", False):
            training = import_module(f"volproc.training.{recipe.replace('-', '_')}")
            yield f"### train {recipe}\n\n{fields(training.Settings)}"


def python() -> Iterator[str]:
    for name in volproc.__all__[1:]:
        verb = getattr(volproc, name)
        signature = inspect.signature(verb)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        call = textwrap.fill(
            f"volproc.{name}{inspect.Signature(bare)}", 96, subsequent_indent="    "
        )
        yield f"### volproc.{name}\n\n```text\n{call}\n\n{inspect.getdoc(verb)}\n```\n"
    yield f"### The `**compute` keywords\n\n{fields(Compute)}"
    for kind in (Volume, Result, Collection):
        yield f"### {kind.__name__}\n\n{inspect.getdoc(kind)}\n"
        members = {n: inspect.getdoc(m) for n, m in vars(kind).items() if hasattr(m, "__get__")}
        yield "".join(
            f"- `{n}`: {cell(doc)}\n" for n, doc in members.items() if doc and n[0] != "_"
        )


def reference() -> str:
    return "\n".join(
        [
            "# Reference\n\nMade from the source by `python docs/make_reference.py`.\n",
            "## Commands\n\nEach takes `--json`, for one JSON object on standard output. Progress "
            "goes to standard error.\nA mistake gives one message and exit status 1; in Python it "
            "raises `volproc.VolprocError`.\n",
            *commands(),
            "## Parameters\n\nGive them with `--set KEY=VALUE`, or in a pipeline file under "
            "`[parameters]` and `[train]`.\n",
            *parameters(),
            "## Python\n",
            *python(),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
