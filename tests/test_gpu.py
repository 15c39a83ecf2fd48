"""The GPU's path. It runs on the CPU device everywhere, and on CUDA too where there is a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import volproc
from volproc import VolprocError
from volproc.grid import Box
from volproc.io.image import Channel
from volproc.io.sources import open_image
from volproc.kernels.intensity import intensity_of
from volproc.kernels.matching import score_labels
from volproc.models import dense_finder
from volproc.models.bleb_finder import BlebFinder
from volproc.models.device import task_device
from volproc.models.file import load_model
from volproc.ops import bleb_mask, dense_mask
from volproc.ops.dense_mask import DenseMask, choose_precision
from volproc.ops.detection import Detection
from volproc.simulate.nerve import simulate_nerve

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MODEL = load_model("starter")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(dense_finder, "_finders", {})
    return request.param


@pytest.fixture(scope="module")
def nerve():
    return simulate_nerve(shape=(14, 101, 150), blebs_per_mvox=200, fill=0.6, seed=6).arrays()[0]


class SmallTiles(Detection):
    tile = (1, 1, 64, 96)


def dense(image, device):
    channel = Channel(open_image(image))
    return DenseMask(SmallTiles(channel, MODEL, 0.5, intensity_of(image)), device)


def whole(mask, precision="float32"):
    box = Box.of(mask.detection.channel.shape)
    bits = mask.bits(box, list(box.tiles(mask.detection.tile)), precision)
    return np.unpackbits(bits[0], axis=2)[..., : box.shape[3]] > 0


def gather(function, items, gpu):
    return list(map(function, items))


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image + np.uint16(33_000),
        lambda image: (image // 32).clip(0, 255).astype("u1"),
        lambda image: image.astype("i2") - 2000,
        lambda image: image.astype("u4") + 100_000,
        lambda image: np.where(image % 97 == 0, np.nan, image),
    ],
    ids=["uint16 above 32767", "uint8", "int16", "uint32", "float with NaN"],
)
def test_tiles_give_the_cpu_finders_mask_of_whole_planes(nerve, device, convert):
    image = convert(nerve[4:8])
    mask = dense(image, device)
    if image.dtype.kind == "f":
        mask = DenseMask(replace(mask.detection, intensity=intensity_of(nerve[4:8])), device)
    padded = np.pad(image, [(0, 0), (24, 27), (24, 26)], "reflect")
    expected = BlebFinder(MODEL, mask.detection.intensity, 0.5).masks(padded)[:, :101, :150]
    assert expected.sum() > 300
    assert np.count_nonzero(whole(mask) != expected) <= 2  # other shapes may round otherwise


def test_the_batch_shrinks_when_memory_runs_out(nerve, device, monkeypatch):
    mask = dense(nerve[4:7], device)
    expected = whole(mask)
    finder = dense_finder.dense_finder(MODEL, task_device(device), "float32")
    network, tried, room = finder._network, [], 2

    def limited(planes):
        tried.append(len(planes))
        if len(planes) > room:
            raise torch.OutOfMemoryError
        return network(planes)

    finder._network, finder.batch_tiles = limited, 8
    assert np.count_nonzero(whole(mask) != expected) <= 2
    assert tried == [8, 4, *[2] * 6]
    room = 0
    with pytest.raises(VolprocError, match="too little free memory"):
        whole(mask)


def test_a_tile_that_overflows_half_precision_is_redone(nerve, device):
    image = nerve[5:6, :64].astype("f4")
    mask = dense(image, device)
    image[0, 30, 10] = 1e17
    np.testing.assert_array_equal(whole(mask, "float16")[..., :96], whole(mask)[..., :96])


def test_half_precision_is_taken_only_where_it_is_seen_to_agree(nerve, device, monkeypatch):
    mask, boxes = dense(nerve, device), [Box((0, 2, 0, 0), (1, 10, 64, 150))]
    checked = choose_precision(gather, mask, boxes)
    assert checked["checked_voxels"] > 1000
    assert checked["precision"] == "float16"
    assert choose_precision(gather, mask, [])["precision"] == "float32"
    half = dense_finder.dense_finder(MODEL, task_device(device), "float16")
    exact = dense_finder.dense_finder(MODEL, task_device(device), "float32")._network
    monkeypatch.setattr(half, "_network", lambda planes: exact(planes) + 0.5)
    assert choose_precision(gather, mask, boxes)["precision"] == "float32"


def test_the_precision_is_decided_once_and_kept_on_resume(nerve, tmp_path, monkeypatch):
    """A run that began on a GPU, here a pretended one, goes on where there is none."""
    options = {"model": "starter", "block": (4, 128, 160), "workers": 1}
    used, bits = [], DenseMask.bits

    def watched(mask, box, tiles, precision):
        used.append(precision)
        if len(used) == 3:
            raise KeyboardInterrupt
        return bits(mask, box, tiles, precision)

    monkeypatch.setattr(dense_mask.DenseMask, "bits", watched)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bleb_mask, "find_device", lambda *_: "cuda")
        patch.setattr(bleb_mask, "choose_precision", lambda *_: {"precision": "float16"})
        volproc.run("blebs", nerve, tmp_path / "a.zarr", **options)
    result = volproc.run("blebs", nerve, tmp_path / "a.zarr", device="cpu", **options)
    assert used == ["float16"] * 5
    assert result.summary["shortcuts"] == {"precision": "float16"}
    assert result.count == volproc.run("blebs", nerve, model="starter", device="cpu").count > 3


@cuda
@pytest.mark.parametrize("exact", [False, True])
def test_cuda_finds_the_cpus_objects_whatever_the_blocks(exact):
    image, _ = simulate_nerve(shape=(64, 700, 1100), blebs_per_mvox=40, seed=7).arrays()
    expected = volproc.run("blebs", image, model="starter", device="cpu", exact=True)
    options = {"model": "starter", "device": "cuda", "exact": exact}
    found = volproc.run("blebs", image, **options)
    assert score_labels(found.labels[...], expected.labels[...]).f1 >= 0.995
    assert found.summary["device"] == "cuda"
    assert not exact or found.summary["shortcuts"]["precision"] == "float32"
    assert not torch.backends.cudnn.allow_tf32
    other = volproc.run("blebs", image, block=(5, 64, 64), workers=3, **options)
    np.testing.assert_array_equal(other.labels, found.labels)
