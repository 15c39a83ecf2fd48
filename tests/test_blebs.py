from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from references import ruled_labels

import volproc
from volproc.grid import Box
from volproc.io.image import Channel
from volproc.io.sources import open_image
from volproc.kernels.matching import score_labels
from volproc.models import bleb_finder
from volproc.models.blebnet import BlebModel, BlebNet
from volproc.models.fast_blebnet import FastBlebNet
from volproc.models.file import Model, load_model
from volproc.models.weights import build_network
from volproc.ops import detection
from volproc.ops.intensity import survey_tissue
from volproc.ops.resample import Resampled
from volproc.simulate.nerve import simulate_nerve

NO_RULES = {"opening": False, "min_planes": 1, "min_voxels": 1, "max_drift_px": 1e9}


@pytest.fixture(scope="module")
def nerve():
    """Just large enough to be screened, in a shape that is a multiple of nothing."""
    return simulate_nerve(shape=(19, 211, 541), blebs_per_mvox=30, fill=0.45, seed=11).arrays()


@pytest.fixture(scope="module")
def exact(nerve):
    return volproc.run("blebs", nerve[0], model="starter", exact=True)


@pytest.fixture(scope="module")
def default(nerve):
    return volproc.run("blebs", nerve[0], model="starter")


def whole_plane_margin(image, model):
    """How far plain torch, on whole planes, puts each voxel above the threshold, in logits."""
    network = build_network(model, BlebModel).network
    intensity = survey_tissue(Channel(open_image(image))).intensity
    height, width = image.shape[1:]
    padded = np.pad(image, [(0, 0), (24, 24 + -height % 8), (24, 24 + -width % 8)], "reflect")
    with torch.inference_mode():
        logits = network(torch.from_numpy(intensity.standardise(padded))[:, None]).numpy()
    logits = (logits[:, 1] - logits[:, 0])[:, 24 : 24 + height, 24 : 24 + width]
    return logits - np.log(model.card.threshold / (1 - model.card.threshold))


def changed(model, **weights):
    return Model(model.card, model.weights | {k.replace("_", "."): v for k, v in weights.items()})


def f1(one, other):
    return score_labels(np.asarray(one), np.asarray(other)).f1


def test_blebnet_has_the_papers_size():
    assert sum(weights.numel() for weights in BlebNet().parameters()) == 75_392


@pytest.mark.parametrize("widths", [(10, 20, 30), (3,), (4, 6), (2, 3, 4, 5)])
def test_the_fast_form_is_the_same_network(widths):
    torch.manual_seed(0)
    network = BlebNet(widths)
    halo = network.halo_px
    planes = torch.randn(2, 32 + 2 * halo, 48 + 2 * halo)
    logits = network(planes[:, None])[:, :, halo:-halo, halo:-halo]
    torch.testing.assert_close(FastBlebNet(network)(planes), logits[:, 1] - logits[:, 0])


@pytest.mark.parametrize("part", [np.s_[8:11], np.s_[9:10, 90:113, 200:231], np.s_[9:11, 100:101]])
def test_tiles_equal_the_whole_plane(nerve, part, monkeypatch):
    monkeypatch.setattr(detection, "_MAX_TILE_PX", 64)
    image, model = nerve[0][part], load_model("starter")
    # A threshold at the median gives seams everywhere the chance to show.
    margin = whole_plane_margin(image, model)
    middle = float(np.median(margin))
    bias = model.weights["network.head.bias"] - np.float32([0, middle])
    result = volproc.run(
        "blebs", image, model=changed(model, network_head_bias=bias), parameters=NO_RULES
    )
    differs = (np.asarray(result.labels) > 0) != (margin > middle)
    assert np.abs(margin - middle)[differs].max(initial=0) < 1e-3


def test_the_result_is_the_network_then_the_rules(nerve, exact):
    assert exact.count > 10
    expected = ruled_labels(whole_plane_margin(nerve[0], load_model("starter")) > 0)
    assert np.array_equal(exact.labels, expected)
    assert f1(exact.labels, nerve[1]) > 0.8


def test_the_default_screens_and_agrees_with_exact(default, exact):
    assert default.summary["screened_share"] > 0.6
    assert exact.summary["screened_share"] == 0
    assert f1(default.labels, exact.labels) >= 0.995


@pytest.mark.parametrize(("block", "workers"), [((5, 100, 100), 1), ((19, 211, 300), 3)])
def test_blocks_workers_and_chunks_change_nothing(nerve, default, block, workers, tmp_path):
    source = zarr.create_array(tmp_path / "a.zarr", data=nerve[0], chunks=(7, 50, 90))
    result = volproc.run("blebs", source, model="starter", block=block, workers=workers)
    assert np.array_equal(result.labels, default.labels)
    pd.testing.assert_frame_equal(result.table, default.table, check_exact=True)


@pytest.mark.parametrize("shift", [-9.0, -1000.0], ids=["timid", "blind"])
def test_the_check_catches_a_scout_that_misses_blebs(nerve, exact, shift):
    model = load_model("starter")
    bias = model.weights["scout.layers.8.bias"] + np.float32(shift)
    result = volproc.run("blebs", nerve[0], model=changed(model, scout_layers_8_bias=bias))
    cutoff = result.summary["shortcuts"]["scout_cutoff"]
    assert cutoff is None or cutoff < 0
    assert f1(result.labels, exact.labels) >= 0.995


def test_the_check_catches_blebs_in_tiles_taken_for_noise(nerve, default, monkeypatch):
    assert default.summary["shortcuts"]["skip_noise"]
    monkeypatch.setattr(bleb_finder, "is_only_noise", lambda *planes: True)
    result = volproc.run("blebs", nerve[0], model="starter")
    assert not result.summary["shortcuts"]["skip_noise"]
    assert np.array_equal(result.labels, default.labels)


def test_a_dim_bleb_alone_in_a_tile_is_found_and_noise_is_not(nerve):
    image = nerve[0].astype(np.float32)
    background = image[0, :8]
    rng = np.random.default_rng(0)
    margin = rng.normal(background.mean(), background.std(), (19, 800, 541))
    z, y, x = np.ogrid[-9:10, -600:200, -100:441]
    rim = np.percentile(image, 97) - background.mean()
    margin += 0.4 * rim * np.exp(-((z / 4.5) ** 2 + (y / 6) ** 2 + (x / 7) ** 2))
    result = volproc.run("blebs", np.concatenate([image, margin], axis=1), model="starter")
    assert result.summary["shortcuts"]["skip_noise"]
    outside = result.table[result.table.y > 211]
    np.testing.assert_allclose(outside[["z", "y", "x"]], [[9, 811, 100]], atol=1)


def with_nan(image):
    image = image.astype(np.float32) / 1e4
    image[:, :3, :40] = np.nan
    return image


@pytest.mark.parametrize(
    "convert",
    [lambda a: a + np.uint16(33_000), lambda a: (a.astype(">i4") - 5000) * 3, with_nan],
    ids=["offset", "signed big-endian", "float with NaN"],
)
def test_gain_offset_and_type_give_the_same_objects(nerve, default, convert):
    result = volproc.run("blebs", convert(nerve[0]), model="starter")
    assert f1(result.labels, default.labels) == 1


def test_changing_a_rule_repeats_no_inference(nerve, tmp_path, monkeypatch):
    store = tmp_path / "s.zarr"
    first = volproc.run("blebs", nerve[0], store, model="starter").table
    monkeypatch.setattr(bleb_finder.BlebFinder, "__init__", None)
    stricter = {"model": "starter", "parameters": {"min_voxels": int(first.voxels.median())}}
    with pytest.raises(volproc.VolprocError, match=r"min_voxels.*--overwrite"):
        volproc.run("blebs", store, **stricter)
    expected = first.voxels[first.voxels >= int(first.voxels.median())].tolist()
    assert volproc.run("blebs", store, name="large", **stricter).table.voxels.tolist() == expected
    assert volproc.run("blebs", store, overwrite=True, **stricter).table.voxels.tolist() == expected


def test_a_finer_volume_is_resampled_and_the_rules_keep_their_size(nerve, default):
    starter = load_model("starter")
    model = Model(replace(starter.card, voxel_size_um=(2.0, 1.0, 1.0)), starter.weights)
    fine = nerve[0].repeat(2, axis=1).repeat(2, axis=2)
    result = volproc.run(
        "blebs", fine, model=model, voxel_size_um=(2, 0.5, 0.5), block=(8, 99, 700)
    )
    assert result.record["identity"]["parameters"]["min_voxels"] == 400
    assert result.labels.shape == fine.shape
    assert f1(result.labels[:, ::2, ::2], default.labels) > 0.9


@pytest.mark.parametrize("plane", [(37, 50), (150, 201)])
def test_resampling_is_torchs_and_the_same_in_any_box(plane):
    image = np.random.default_rng(0).random((2, 90, 121), np.float32)
    view = Resampled(Channel(open_image(image)), plane)
    whole = view.read(Box.of(view.info.shape), 0)
    expected = torch.nn.functional.interpolate(
        torch.from_numpy(image)[None], plane, mode="bilinear", antialias=True
    )
    inner = np.s_[..., 2:-2, 2:-2]
    np.testing.assert_allclose(whole[inner], expected[inner], atol=1e-4)
    box = Box((0, 1, 11, 7), (1, 2, 30, 44))
    assert np.array_equal(view.read(box, 0), whole[box.slices])
