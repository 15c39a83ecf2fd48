"""The best-focus recipe: one stack, a study, export and evaluation."""

import json

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from distributed import Client
from stacks import disc_labels, disc_model, disc_pixels, write_planes, write_stack

import volproc
from volproc.cli import main
from volproc.errors import VolprocError
from volproc.ops import neuron_search

# The frame of a 64 px image covers 16 to 47.
COUNTED = [(1, 24, 24), (2, 14, 40), (3, 34, 50)]
NOT_COUNTED = [(2, 36, 16), (1, 47, 34), (0, 34, 34), (4, 24, 38), (2, 6, 6)]
DESIGN = {
    "section_interval": 5,
    "grid_step_um": 160,
    "pixel_size_um": 0.5,
    "z_step_um": 2,
    "thickness_um": 18,
}
PER_COUNT = 5 * (160 / 16) ** 2 * (18 / 6)
SECTIONS = {1: [3, 1], 2: [0, 0], 3: [2, 3], 4: [1, 2]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return disc_model(tmp_path_factory.mktemp("model") / "discs.safetensors")


@pytest.fixture
def tree(tmp_path):
    for animal in ("m1", "m2"):
        for section, counts in SECTIONS.items():
            for stack, count in enumerate(counts, 1):
                path = tmp_path / "tree" / animal / f"section{8 + section}" / f"stack{stack}.tif"
                write_stack(path, COUNTED[:count] + NOT_COUNTED, truth=True)
    return tmp_path / "tree"


@pytest.fixture
def count(tree, model):
    def run(output="study", parameters=None, **options):
        parameters = DESIGN | (parameters or {})
        options = {"model": model, "parameters": parameters, **options}
        return volproc.run("best-focus", tree, tree.parent / output, **options)

    return run


def estimates(study):
    return [animal["estimate"] for animal in study.summary["animals"]]


def test_one_stack_gives_labels_and_says_which_the_frame_counts(tmp_path, model):
    discs = sorted(COUNTED + NOT_COUNTED)
    source = write_stack(tmp_path / "stack.tif", discs, truth=True)
    result = volproc.run("best-focus", source, tmp_path / "out", model=model, block=(2, 32, 32))
    assert np.array_equal(result.labels[...], disc_labels(discs))
    assert result.table[["z", "y", "x"]].to_numpy().tolist() == np.array(discs).tolist()
    assert result.table["counted"].tolist() == [disc in COUNTED for disc in discs]
    assert (result.name, result.count, result.summary["counted"]) == ("neurons", 8, 3)
    assert volproc.evaluate(tmp_path / "out", tmp_path / "stack_truth.tif", "best-focus")["f1"] == 1


@pytest.mark.parametrize("binning", [1, 2])
def test_a_deep_stack_with_a_field_of_several_tiles(tmp_path, binning):
    model = disc_model(tmp_path / "model", binning=binning)
    discs = [(0, 20, 511), (3, 40, 1024), (4, 20, 700), (6, 20, 700), (8, 50, 1094)]
    source = write_stack(tmp_path / "deep.tif", discs, (9, 71, 1101))
    table = volproc.run("best-focus", source, tmp_path / "out", model=model).table
    np.testing.assert_allclose(table[["z", "y", "x"]], discs, atol=0.5)


def test_a_study_gives_each_animals_total_and_error(count):
    study = count()
    assert estimates(study) == pytest.approx([12 * PER_COUNT] * 2)
    # Sections 9 to 12 count 4, 0, 5, 3: A = 50, B = 15, C = 20.
    assert study.summary["animals"][0]["ce"] == pytest.approx((12 + 74 / 240) ** 0.5 / 12)
    sections = study.read_table("neurons_sections")
    assert sections["counted"].tolist() == [4, 0, 5, 3] * 2
    assert sections["estimate"].tolist() == pytest.approx(sections["counted"] * PER_COUNT)
    assert study.count == len(study.table) == 2 * (12 + 8 * 5)


def test_without_a_design_there_are_counts_and_no_estimate(count):
    study = count(parameters={"thickness_um": None, "z_step_um": None})
    assert estimates(study) == [None, None]
    assert study.summary["counted"] == 24
    assert "lacks z_step_um, thickness_um" in study.summary["text"]


def test_a_design_in_the_wrong_units_gives_no_estimate(count):
    assert "Check z_step_um" in count(parameters={"z_step_um": 2000}).summary["text"]
    assert "Check pixel_size_um" in count(parameters={"grid_step_um": 0.16}).summary["text"]


def test_the_sheet_the_frame_and_the_guards_change_without_inference(count, tmp_path):
    count()
    (tmp_path / "design.csv").write_text("Animal;Thickness (µm)\nM2;22,5\n", encoding="utf-8")
    study = count(parameters={"sheet_file": tmp_path / "design.csv"}, overwrite=True)
    assert estimates(study) == pytest.approx([12 * PER_COUNT, 15 * PER_COUNT])
    unguarded = count(parameters={"guard_planes": 0}, overwrite=True)
    assert estimates(unguarded)[0] == pytest.approx((12 + 16) * PER_COUNT * 3 / 5)
    assert study.summary["computed"] == unguarded.summary["computed"] == 0


def test_a_design_fills_in_a_study_but_changing_or_forgetting_one_needs_overwrite(count):
    count(parameters={"thickness_um": None})
    assert estimates(count()) == pytest.approx([12 * PER_COUNT] * 2)
    for change, message in [
        ({"thickness_um": None}, "m1's 'estimate', from 18,000 to none"),
        ({"section_interval": 6}, "from 18,000 to 21,600"),
        ({"guard_planes": 0}, "'counted', from 12 to 28"),
        ({"exclude": "m2/section9/stack1"}, "m2's 'counted'"),
        ({"smoothness": 0}, "'ce'"),
    ]:
        with pytest.raises(VolprocError, match=message):
            count(parameters=change)
    assert estimates(count()) == pytest.approx([12 * PER_COUNT] * 2)


def test_verify_finds_damaged_outlines_and_the_next_run_repairs_them(count, tmp_path):
    expected = count().table
    (tmp_path / "study/volproc/neurons/findings.msgpack").write_bytes(b"x")
    (damage,) = volproc.verify(tmp_path / "study")["damaged"]
    assert damage["file"].endswith("findings.msgpack")
    assert count().table.equals(expected) and volproc.verify(tmp_path / "study")["intact"]


def test_only_new_and_changed_stacks_are_read_and_the_order_does_not_matter(count, tree):
    assert count().summary["computed"] == 16
    write_stack(tree / "m1/section10/stack3.tif", COUNTED)
    write_stack(tree / "m2/section9/stack1.tif", [])
    grown = count(workers=1)
    assert (grown.summary["computed"], grown.summary["counted"]) == (2, 24)
    pd.testing.assert_frame_equal(grown.table, count("afresh", workers=3).table)


def test_an_interrupted_study_keeps_its_finished_batches(count, tree, monkeypatch):
    read, real = [], neuron_search.read_stack

    def interrupt(image, channel):
        read.append(image.name)
        if len(read) == 12:
            raise KeyboardInterrupt
        return real(image, channel)

    monkeypatch.setattr(neuron_search, "read_stack", interrupt)
    with pytest.raises(KeyboardInterrupt):
        count(workers=1)
    write_stack(tree / "m0/section1/stack1.tif", [])
    assert count().summary["computed"] == 9


def test_many_stacks_make_few_files(tmp_path, model):
    for number in range(300):
        write_stack(tmp_path / f"tree/m/s{number // 50}/{number}.tif", [], (5, 8, 8))
    volproc.run("best-focus", tmp_path / "tree", tmp_path / "study", model=model, workers=2)
    assert sum(path.is_file() for path in (tmp_path / "study").rglob("*")) < 75


def _lose_middle_plane(path):
    path.unlink()
    write_planes(path.with_suffix(""), COUNTED)[2].unlink()


def _lose_last_plane(path):
    path.unlink()
    write_planes(path.with_suffix(""), COUNTED)[4].unlink()


def _lose_all_planes_but_one(path):
    path.unlink()
    for plane in write_planes(path.with_suffix(""), COUNTED)[1:]:
        plane.unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_lose_middle_plane, "a plane is missing"),
        (_lose_last_plane, "has 4 planes"),
        (_lose_all_planes_but_one, "has 1 plane,"),
        (lambda path: write_stack(path, COUNTED, (5, 64, 60)), "5 planes of 60×64 px, and most"),
        (lambda path: write_stack(path, COUNTED, (6, 64, 64)), "6 planes of 64×64 px, and most"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "Cannot read"),
        (lambda path: tifffile.imwrite(path, disc_pixels([])[..., 0]), "is grey"),
    ],
)
def test_a_bad_stack_is_named_and_withholds_its_animals_estimate(count, tree, damage, message):
    damage(tree / "m1/section9/stack1.tif")
    study = count()
    assert list(study.summary["failed"]) == ["m1/section9/stack1"]
    assert message in study.summary["failed"]["m1/section9/stack1"]
    assert estimates(study) == [None, pytest.approx(12 * PER_COUNT)]
    # The section's other stack counts 1, and now stands for both.
    excluded = count(parameters={"exclude": "m1/section9/stack1.tif"})
    assert not excluded.summary["failed"]
    assert estimates(excluded)[0] == pytest.approx(10 * PER_COUNT)


def test_deleting_a_failed_stack_does_not_mend_it(count, tree):
    path = tree / "m1/section9/stack1.tif"
    good = path.read_bytes()
    path.write_bytes(b"")
    count()
    path.unlink()
    assert "is gone" in count().summary["failed"]["m1/section9/stack1"]
    path.write_bytes(good)
    assert estimates(count())[0] == pytest.approx(12 * PER_COUNT)
    path.unlink()
    assert count(overwrite=True).summary["stacks"] == 15


def test_an_overview_picture_is_no_stack(count, tree):
    cv2.imwrite(str(tree / "m1/overview.png"), disc_pixels([])[0])
    assert estimates(count()) == pytest.approx([12 * PER_COUNT] * 2)


def test_one_animals_folder_is_a_study_and_a_dask_client_gives_the_same(count, tree, model):
    with Client(processes=False, n_workers=1, dashboard_address=None):
        alone = volproc.run(
            "best-focus", tree / "m1", tree.parent / "alone", model=model, parameters=DESIGN
        )
    assert alone.summary["animals"] == count().summary["animals"][:1]


def test_a_missing_section_is_pointed_out(count, tree):
    (tree / "m1/section11").rename(tree.parent / "elsewhere")
    assert "m1: If a section is missing between section10 and section12" in count().summary["text"]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"frame_px": 64}, "no room round a frame"),
        ({"guard_planes": 3}, "all of them are guards"),
        ({"exclude": ["m1/section1"]}, "no stack or folder"),
        ({"sheet_file": "absent.csv"}, "Cannot read absent.csv"),
        ({"stride": 6}, "at most 5"),
        ({"thickness_um": 0}, "thickness_um cannot be 0"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(count, tmp_path, parameters, message):
    with pytest.raises(VolprocError, match=message):
        count(parameters=parameters)
    assert not (tmp_path / "study").exists()


def test_another_threshold_needs_overwrite(count):
    count()
    with pytest.raises(VolprocError, match="changed: threshold"):
        count(parameters={"threshold": 0.4})
    assert count(parameters={"threshold": 0.4}, overwrite=True).summary["computed"] == 16


def test_the_commands_from_folder_to_csv_and_scores(tree, model, tmp_path, capsys):
    (tree / "m2").rename(tree / "=m2")
    write_stack(tree / "m1/section9/stack1.tif", COUNTED[1:] + NOT_COUNTED)  # misses one
    (tree / "m1/section10/stack1.tif").write_bytes(b"")
    study, cells = str(tmp_path / "study"), str(tmp_path / "cells.csv")
    assert main(["run", "best-focus", str(tree), "-o", study, "--model", str(model)]) == 1
    assert "m1/section10/stack1: Cannot read" in capsys.readouterr().out
    assert main(["export", study, cells, "--format", "csv"]) == 0
    rows = pd.read_csv(cells)
    assert {"source", "animal", "section", "plane", "counted"} <= set(rows)
    assert rows.groupby("animal")["counted"].sum().to_dict() == {"'=m2": 12, "m1": 11}
    capsys.readouterr()
    assert main(["evaluate", study, str(tree), "--measure", "best-focus", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["precision"], scores["recall"], scores["stacks"]) == (1, 98 / 99, 15)
    framed = volproc.evaluate(study, tree, "best-focus", settings={"in_frame": True})
    assert (framed["predicted"], framed["true"]) == (23 + 30, 24 + 30)
