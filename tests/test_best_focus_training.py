"""Training best-focus models, from each kind of annotation."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from stacks import disc_labels, disc_model, write_planes, write_stack

import volproc
from volproc.errors import VolprocError
from volproc.io.roi_writer import write_outlines
from volproc.models.file import Model, load_model
from volproc.models.neuron_finder import NeuronFinder
from volproc.simulate.brightfield import Protocol, write_study
from volproc.training.best_focus_balance import balance
from volproc.training.best_focus_data import load_stacks
from volproc.training.best_focus_fit import weighted_loss

DISCS = [(0, 20, 30), (3, 40, 12), (4, 41, 50)]
TINY = {"steps": 2, "width": 2, "depth": 1, "crop_px": 32}


def write_manual(path, stacks, first_slice=0):
    def cell(z, y, x):
        square = [[x - 4, y - 4], [x + 4, y - 4], [x + 4, y + 4], [x - 4, y + 4]]
        return {"sliceNo": z + first_slice, "centroid": [x, y], "area": 64, "contour": square}

    cells = [cell(*disc) for disc in DISCS]
    listed = [{"StackName": name, "height": 64, "Width": 64, "cells": cells} for name in stacks]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"total_stacks": len(stacks), "Section 1": listed}))


def test_every_kind_of_annotation_gives_the_same_cells(tmp_path):
    write_stack(tmp_path / "labels/s1/a.tif", DISCS, truth=True)
    write_stack(tmp_path / "labels/s1/unmarked.tif", DISCS)
    zipped = write_stack(tmp_path / "zipped/s1/a.tif", DISCS).with_suffix(".zip")
    write_outlines(zipped, enumerate(disc_labels(DISCS)))
    write_planes(tmp_path / "PI3/Section 1/Stack 1", DISCS)
    write_manual(tmp_path / "PI3_annotated/ManualAnnotation.json", ["PI3_Section1_Stack1"])
    write_planes(tmp_path / "PI4/Section 1/Stack1/Stack", DISCS)
    write_manual(tmp_path / "PI4/ManualAnnotation.json", ["Stack1"])
    stacks, passed_over = load_stacks([tmp_path], 5)
    assert [stack.animal for stack in stacks] == ["labels", "PI3", "PI4", "zipped"]
    assert passed_over == ["labels/s1/unmarked"]
    for stack in stacks:
        assert [(n.plane, n.y, n.x) for n in stack.neurons] == DISCS
        assert np.array_equal(stack.channels, stacks[0].channels)


def test_slices_counted_from_one_are_noticed(tmp_path):
    for name in "ab":
        write_stack(tmp_path / f"m/Section 1/{name}.tif", DISCS)
    write_manual(tmp_path / "m/ManualAnnotation.json", "ab", first_slice=1)
    with pytest.raises(VolprocError, match="first_slice=1"):
        load_stacks([tmp_path], 5)
    stacks, _ = load_stacks([tmp_path], 5, first_slice=1)
    assert [neuron.plane for neuron in stacks[0].neurons] == [0, 3, 4]


def test_all_problems_are_named_before_training(tmp_path):
    write_stack(tmp_path / "m/s1/short.tif", DISCS[:1], (4, 64, 64), truth=True)
    write_stack(write_stack(tmp_path / "m/s1/wide.tif", DISCS, truth=True), DISCS, (5, 64, 70))
    with pytest.raises(VolprocError, match=r"(?s)2 problems.*short.tif has 4 planes.*wide_truth"):
        volproc.train("best-focus", tmp_path, tmp_path / "model.safetensors")


def test_the_loss_is_the_weighted_sum_of_each_classs_cross_entropy():
    logits = torch.tensor([0.2, 0.3, 0.5]).log().view(1, 3, 1, 1)
    loss = weighted_loss(lambda _: logits, logits, torch.ones(1, 2, 1, 1), cell_weight=3)
    cells = -0.5 * math.log(0.2 * 0.8) - 0.5 * math.log(0.3 * 0.7)
    assert loss.item() == pytest.approx(3 * cells - math.log(0.5))


def test_cross_validation_prints_the_papers_table(tmp_path):
    data = tmp_path / "data"
    for animal, cells in (("m1", 1), ("m2", 2), ("m10", 3)):
        for stack in "ab":
            write_stack(data / animal / "s1" / f"{stack}.tif", DISCS[:cells], truth=True)
    settings = TINY | {"cross_validate": True}
    result = volproc.train(
        "best-focus", data, tmp_path / "m.safetensors", settings=settings, workers=1
    )
    table = load_model(tmp_path / "m.safetensors").card.scores["cross_validation"]
    assert {name: row["true"] for name, row in table["animals"].items()} == {
        "m1": 2,
        "m2": 4,
        "m10": 6,
    }
    assert [line.split()[0] for line in result["text"].splitlines()[-5:]] == [
        "m1",
        "m2",
        "m10",
        "Mean",
        "STD",
    ]
    assert not list(tmp_path.glob("*.checkpoint"))
    with pytest.raises(VolprocError, match="several animals"):
        volproc.train("best-focus", data / "m1", tmp_path / "one", settings=settings)
    with pytest.raises(VolprocError, match="cannot be left out"):
        volproc.train("best-focus", data, tmp_path / "on", settings=settings, start=result["model"])


def test_a_short_training_finds_the_neurons_of_another_animal(tmp_path):
    protocol = Protocol(sections=3, region_um=450, grid_step_um=150, field_px=192)
    write_study(tmp_path / "train", [1], protocol)
    write_study(tmp_path / "test", [2], protocol)
    model, settings = (
        tmp_path / "model.safetensors",
        {"steps": 200, "crop_px": 32, "width": 12, "depth": 2},
    )
    volproc.train("best-focus", tmp_path / "train", model, settings=settings, workers=1)
    design = {"sheet_file": tmp_path / "test/design.csv"}
    study = volproc.run(
        "best-focus", tmp_path / "test", tmp_path / "study", model=model, parameters=design
    )
    assert volproc.evaluate(study, tmp_path / "test", "best-focus")["f1"] > 0.65
    assert study.summary["animals"][0]["estimate"] > 0
    assert load_model(model).card.preprocessing["binning"] == 2
    assert model.with_suffix(".png").exists()


def test_the_pipeline_files_train_and_count(tmp_path):
    for name in ("m1/s1/a", "m1/s1/b", "m1/s2/a"):
        write_stack(tmp_path / f"tree/{name}.tif", DISCS, truth=True)
    tree, model = tmp_path / "tree", tmp_path / "neurons.safetensors"
    paper, plain = (
        shutil.copy(Path(__file__).parents[1] / "pipelines" / name, tmp_path)
        for name in ("best-focus-paper.toml", "best-focus.toml")
    )
    volproc.train(paper, tree, model, settings={"steps": 1, "batch": 2, "crop_px": 32})
    assert sum(weights.size for weights in load_model(model).weights.values()) == 7_760_838
    study = volproc.run(paper, tree, tmp_path / "paper", model=model)
    assert study.record["identity"]["parameters"]["min_area_px"] == 500
    assert study.read_table("neurons_stacks")["counted_planes"].tolist() == [5] * 3
    disc_model(model)  # the file finds its model beside itself
    assert volproc.run(plain, tree, tmp_path / "plain").count == 3 * len(DISCS)


def test_a_network_that_leans_to_the_guard_planes_is_corrected(tmp_path):
    """Every cell is in plane 3, and shows a little more strongly in plane 4."""
    discs = [(3, y, x) for y in (16, 32, 48) for x in (16, 32, 48)]
    for name in "ab":
        write_stack(tmp_path / f"m/s1/{name}.tif", discs, truth=True)
    stacks, _ = load_stacks([tmp_path], 5)
    model = load_model(disc_model(tmp_path / "model.safetensors"))
    finder = NeuronFinder(model)
    cells = disc_labels(discs)[3] > 0

    def leaning(_):
        return (np.array([0, 0, 0, 0.4, 0.55], np.float32)[:, None, None] * cells)[None]

    chosen, score = balance(leaning, finder.preprocessing, finder.limits, stacks[:1], stacks[1:])
    assert score.f1 == 1
    assert chosen.inward_logit == pytest.approx(1 / 3)  # the least that outweighs ln(0.55 / 0.4)
    for logit, plane in ((0, 4), (chosen.inward_logit, 3)):
        stored = model.card.postprocessing | {"inward_logit": logit}
        finder = NeuronFinder(Model(replace(model.card, postprocessing=stored), model.weights))
        finder.network.predict = leaning
        assert [neuron.plane for neuron in finder(stacks[0].channels)] == [plane] * len(discs)
