import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage

import volproc
from volproc.cli import main
from volproc.cli.results import reply_with
from volproc.errors import VolprocError
from volproc.io.settings import build_parameters
from volproc.kernels.cells import CellLimits, encode_mask, find_cells
from volproc.kernels.frames import Preprocessing
from volproc.models import cell_finder
from volproc.models.file import Model, ModelCard, load_model
from volproc.models.mimo import MimoUNet
from volproc.models.weights import build_network, weights_of
from volproc.recipes.parts.parameters import read_recipe
from volproc.recipes.timelapse import Parameters
from volproc.simulate.timelapse import simulate_timelapse
from volproc.training.sequences import find_sequences, prepare
from volproc.training.timelapse import Settings

PIPELINES = Path(__file__).parents[1] / "pipelines"
CROWDED = {"radius_px": 6, "coverage": 0.6}


def save_stack(path, values):
    tifffile.imwrite(path, values, imagej=True, metadata={"axes": "TYX"})


def save_frames(pattern, frames, first=0):
    pattern.parent.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames, first):
        tifffile.imwrite(str(pattern).format(f"{number:03}"), frame)


def train(data, output, recipe="timelapse", **settings):
    return volproc.train(recipe, data, output, settings=settings, workers=1)


def run(frames, model, axes="TYX", compute=(), **parameters):
    options = {"workers": 1, **dict(compute)}
    return volproc.run(
        "timelapse", frames, model=model, axes=axes, parameters=parameters, **options
    )


def in_raster_order(frames):
    """Number the objects of separately labelled frames 1..N by their first pixels."""
    unique = np.stack([np.where(f > 0, f + np.int64(i * 10**6), 0) for i, f in enumerate(frames)])
    ids, first = np.unique(unique[unique > 0], return_index=True)
    return np.where(unique > 0, 1 + np.argsort(np.argsort(first))[np.searchsorted(ids, unique)], 0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timelapse")
    sequence = simulate_timelapse((10, 160, 160), **CROWDED)
    save_stack(folder / "a.tif", sequence.frames)
    save_stack(folder / "a_truth.tif", sequence.labels)
    model = folder / "cells.safetensors"
    train(folder / "a.tif", model, steps=300, crop_px=32, depth=2, learning_rate=0.01)
    return model


def copying_model(cores=True):
    """A network whose cell map is "above the dark level" and whose core map is "far above it"."""
    architecture = {"planes_in": 1, "planes_out": 1 + cores, "width": 1, "depth": 1}
    weights = {name: 0 * values for name, values in weights_of(MimoUNet(**architecture)).items()}
    for layer in ("down.0.0", "down.0.2", "merge.0.0", "merge.0.2"):
        weights[f"{layer}.weight"][0, -1, 1, 1] = 1
    weights["logits.weight"][:] = 1
    weights["logits.bias"][:] = [-1e-4, -0.1][: 1 + cores]
    sizes = {"smallest_cell_px": 40, "mean_cell_px": 100}
    return Model(ModelCard("timelapse", architecture, postprocessing=sizes), weights)


def test_crowded_cells_from_the_command_line_to_challenge_files(trained, tmp_path, capsys):
    def command(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    unseen = simulate_timelapse((5, 120, 130), seed=1, **CROWDED)
    save_frames(tmp_path / "02/t{}.tif", unseen.frames)
    save_frames(tmp_path / "02_GT/SEG/man_seg{}.tif", unseen.labels)
    save_frames(tmp_path / "02_GT/TRA/man_track{}.tif", unseen.labels)
    store, exported = tmp_path / "02.ome.zarr", tmp_path / "02_RES"
    count = command("run", "timelapse", tmp_path / "02", "-o", store, "--model", trained)["count"]
    command("export", store, exported, "--format", "ctc")
    scores = command("evaluate", store, tmp_path / "02_GT", "--measure", "ctc")
    assert scores["det"] > 0.93 and scores["seg"] > 0.75
    assert command("evaluate", exported, tmp_path / "02_GT", "--measure", "ctc") == pytest.approx(
        scores
    )

    masks = [tifffile.imread(exported / f"mask00{t}.tif") for t in range(5)]
    assert {(mask.dtype.name, mask.shape) for mask in masks} == {("uint16", (120, 130))}
    table = volproc.open(store).results["cells"].table
    assert len(table) == count
    for mask, (_, rows) in zip(masks, table.groupby("t"), strict=True):
        assert np.bincount(mask.ravel())[1:].tolist() == rows["voxels"].tolist()


@pytest.mark.parametrize("bin_px", [1, 2])
def test_any_blocks_give_what_plain_torch_gives_on_the_whole_sequence(trained, monkeypatch, bin_px):
    monkeypatch.setattr(cell_finder, "TILE_PX", 32)
    model = load_model(trained)
    model = replace(model, card=replace(model.card, preprocessing={"bin_px": bin_px}))
    frames = simulate_timelapse((6, 79, 87), radius_px=6 * bin_px, coverage=0.6, seed=2).frames
    frames = frames * np.arange(1, 7, dtype=np.uint16)[:, None, None]

    network = build_network(model, MimoUNet)
    prepared = torch.tensor(np.stack([Preprocessing(bin_px=bin_px).apply_whole(f) for f in frames]))
    prepared = torch.nn.functional.pad(prepared, (0, 2 - bin_px, 0, 2 - bin_px), "reflect")
    sums, votes = torch.zeros(2, *prepared.shape), torch.zeros(6, 1, 1)
    for start in (0, 2, 3):
        output = network(prepared[None, start : start + 3]).detach().sigmoid()
        sums[:, start : start + 3] += output.reshape(2, 3, *prepared.shape[1:])
        votes[start : start + 3] += 1
    whole = torch.nn.functional.interpolate(sums / votes, scale_factor=bin_px, mode="bilinear")
    masks = [encode_mask(maps, 0.5) for maps in whole[..., :79, :87].numpy().swapaxes(0, 1)]
    expected = in_raster_order([find_cells(mask, CellLimits(10, 500)) for mask in masks])

    limits = {"stride": 2, "min_area_px": 10, "split_area_px": 500}
    default = run(frames, model, **limits)
    small = run(frames, model, compute={"block": (2, 27, 45), "workers": 2}, **limits)
    assert default.count > 50
    np.testing.assert_array_equal(default.labels[...], expected)
    np.testing.assert_array_equal(small.labels[...], expected)
    assert small.table.equals(default.table) and small.rejected.equals(default.rejected)


@pytest.mark.parametrize("cores", [True, False])
def test_holes_islands_and_splits_cross_block_borders(cores):
    noise = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(size=(2, 60, 90)), (0, 1.2, 1.2)
    )
    mask = np.digitize(noise, [0.03, 0.25]).astype(np.uint8)
    mask[0, 4:52, 4:56] = 0
    mask[0, 5:51, 5:55], mask[0, 7:49, 7:53] = 1, 0  # its hole holds a whole block,
    mask[0, 30:40, 12:20] = mask[0, 44, 40:44] = 1  # a cell and a speck
    frames = np.array([0, 1, 1000], np.uint16)[mask]
    result = run(frames, copying_model(cores), compute={"block": (1, 21, 23)})
    seen = mask if cores else mask.clip(max=1)
    expected = in_raster_order([find_cells(frame, CellLimits(10, 200)) for frame in seen])
    np.testing.assert_array_equal(result.labels[...], expected)
    assert 0 < expected[0, 44, 41] == expected[0, 45, 41] != expected[0, 35, 15]
    assert result.rejected["voxels"].sum() == np.count_nonzero(mask[expected == 0]) > 0


def test_windows_run_along_time_or_z_and_over_short_sequences(trained):
    frames = simulate_timelapse((4, 50, 60), seed=3, **CROWDED).frames
    along_time = run(frames, trained).labels[...]
    np.testing.assert_array_equal(run(frames, trained, "ZYX").labels[...], along_time)
    both = np.stack([frames, frames[::-1]])
    np.testing.assert_array_equal(run(both, trained, "TZYX", along="z").labels[0], along_time)
    by_time = run(both.swapaxes(0, 1), trained, "TZYX").labels[:, 0]
    np.testing.assert_array_equal(in_raster_order(by_time), along_time)
    assert run(frames[0], trained, "YX").count == pytest.approx(along_time[0].max(), rel=0.2)
    assert run(np.zeros_like(frames), trained).count == 0


def test_another_size_limit_does_not_run_the_network_again(trained, tmp_path, monkeypatch):
    frames = simulate_timelapse((2, 50, 60), seed=3, **CROWDED).frames
    store = volproc.ingest(frames, tmp_path / "a.ome.zarr", axes="TYX")
    before = run(store, trained, None).count
    monkeypatch.delattr(cell_finder.CellFinder, "mask")
    assert 0 < run(store, trained, None, {"overwrite": True}, min_area_px=100).count < before


def test_memory_does_not_grow_with_the_number_of_frames(tmp_path):
    def peak_bytes(count):
        frames = np.zeros((count, 256, 256), np.uint16)
        frames[:, 10:30, 10:30] = 1
        store = volproc.ingest(frames, tmp_path / f"{count}.ome.zarr", axes="TYX")
        tracemalloc.start()
        assert run(store, copying_model(), None, {"block": (8, 256, 256)}).count == count
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    few, many = peak_bytes(64), peak_bytes(192)
    assert many - few < 128 * 256 * 256 / 4


def test_a_wrong_model_or_stride_is_refused_before_anything_is_written(trained, tmp_path):
    frames, store = np.zeros((4, 20, 20), np.uint8), tmp_path / "out.ome.zarr"
    with pytest.raises(VolprocError, match="is a blebs model, and this needs a timelapse model"):
        volproc.run("timelapse", frames, store, model=Model(ModelCard("blebs", {}), {}))
    with pytest.raises(VolprocError, match="stride of 4"):
        volproc.run("timelapse", frames, store, model=trained, parameters={"stride": 4})
    assert not store.exists()


def test_a_model_from_another_pixel_size_is_pointed_out():
    model = copying_model()
    model = replace(model, card=replace(model.card, voxel_size_um=(None, 0.2, 0.2)))
    other, same = (
        run(np.eye(9, dtype=np.uint8), model, "YX", {"voxel_size_um": (None, size, size)})
        for size in (0.5, 0.21)
    )
    assert "pixels of 0.5 µm" in reply_with(other.summary).text
    assert same.summary["notes"] == []


def test_training_ignores_cells_that_only_a_gold_marker_shows(tmp_path):
    labels = np.zeros((3, 60, 60), np.uint16)
    labels[:, 5:15, 5:15] = 4
    markers = labels.copy()
    markers[0, 40, 40] = 9
    save_frames(tmp_path / "01/t{}.tif", markers, first=10)
    save_frames(tmp_path / "01_ST/SEG/man_seg{}.tif", labels[:2], first=10)
    save_frames(tmp_path / "01_GT/TRA/man_track{}.tif", markers, first=10)
    [sequence] = find_sequences([tmp_path], None)
    cell, _, _, known = prepare(sequence, Preprocessing(), radius_px=6).targets
    np.testing.assert_array_equal(cell[:2] > 0, labels[:2] > 0)
    assert not known[0, 35:46, 35:46].any() and known[0, :30].all()
    assert known[1].all() and not known[2].any()


def test_the_papers_pipeline_trains_on_a_challenge_folder_and_runs(tmp_path):
    sequence = simulate_timelapse((6, 40, 48), radius_px=5, seed=4)
    save_frames(tmp_path / "01/t{}.tif", sequence.frames)
    save_frames(tmp_path / "01_ST/SEG/man_seg{}.tif", sequence.labels)
    paper, model = PIPELINES / "timelapse-paper.toml", tmp_path / "m.safetensors"
    assert train(tmp_path / "01", model, paper, width=2, epochs=2)["steps"] == 2
    whole = [
        np.sum(frame == cell)
        for frame in sequence.labels
        for cell in set(frame.ravel()) - {0, *frame[[0, -1]].ravel(), *frame[:, [0, -1]].ravel()}
    ]
    used = volproc.run(paper, sequence.frames, model=model).record["identity"]["parameters"]
    assert (used["stride"], used["min_area_px"]) == (1, min(whole))
    assert used["split_area_px"] == 2 * round(np.mean(whole))


def test_the_default_pipeline_file_holds_the_defaults(trained):
    pipeline = read_recipe(PIPELINES / "timelapse.toml")
    assert build_parameters(Settings, pipeline.train) == Settings()
    assert build_parameters(Parameters, pipeline.parameters) == Parameters()
    frames = simulate_timelapse((4, 64, 64), seed=3, **CROWDED).frames
    plain, from_file = (
        volproc.run(recipe, frames, model=trained).table
        for recipe in ("timelapse", PIPELINES / "timelapse.toml")
    )
    assert len(plain) > 10 and from_file.equals(plain)


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (None, "a.tif has no annotation"),
        (np.zeros((3, 20, 20), np.uint8), "holds no cell"),
        (np.ones((2, 20, 20), np.uint8), "must be the same size"),
    ],
)
def test_unusable_training_data_is_named(tmp_path, truth, message):
    save_stack(tmp_path / "a.tif", np.zeros((3, 20, 20), np.uint8))
    if truth is not None:
        save_stack(tmp_path / "a_truth.tif", truth)
    with pytest.raises(VolprocError, match=message):
        train(tmp_path / "a.tif", tmp_path / "m.safetensors", steps=1)
