import json

import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage

import volproc
from volproc import VolprocError
from volproc.cli import main
from volproc.io.annotations import AnnotatedPlane
from volproc.io.roi_writer import write_outlines
from volproc.kernels.intensity import Intensity, intensity_of
from volproc.models.blebnet import SCOUT_HALO_PX, BlebModel, BlebNet
from volproc.models.file import load_model
from volproc.models.weights import build_network
from volproc.training.blebs_crops import Crops, Plane
from volproc.training.blebs_data import bleb_masks, common_scale, split
from volproc.training.blebs_network import bleb_loss, find_sections, plane_logits

Y, X = np.indices((128, 256))
CENTRES = [(y, x) for y in (24, 64, 104) for x in range(20, 256, 36)]


def discs(radius_px, centres=CENTRES):
    labels = np.zeros(Y.shape, np.int32)
    for label, (y, x) in enumerate(centres, 1):
        labels[np.hypot(Y - y, X - x) <= radius_px] = label
    return labels


def photograph(labels, seed=0):
    noise = np.random.default_rng(seed).normal(0, 10, labels.shape)
    return (200 + noise + 80 * ndimage.gaussian_filter(1.0 * (labels > 0), 1)).astype(np.uint16)


def annotated(pixels, labels, group="nerve", pixel_um=None):
    return AnnotatedPlane(
        "p", pixels, labels, Intensity(0, 1), group, 0, (None, pixel_um, pixel_um)
    )


@pytest.fixture
def data(tmp_path):
    """A calibrated stack with two outlined planes, and one whose blebs nobody outlined."""
    folder = tmp_path / "data"
    folder.mkdir()
    stack = np.stack([photograph(discs(5), seed) for seed in range(3)])
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 3.0}
    tifffile.imwrite(folder / "a.tif", stack, imagej=True, resolution=(2, 2), metadata=metadata)
    write_outlines(folder / "a.zip", [(0, discs(10)), (2, discs(10))])
    return folder


def test_loose_outlines_teach_a_new_network_the_cores(data, tmp_path, capsys):
    path = tmp_path / "m.safetensors"
    options = ["--set", "steps=100", "--set", "batch=2", "--workers", "1", "--json"]
    assert main(["train", "blebs", str(data), "-o", str(path), *options]) == 0
    reply = json.loads(capsys.readouterr().out)
    assert (reply["planes"], reply["outlines"], reply["shrunk_outlines"]) == (2, 42, 42)
    assert sorted(p.name for p in tmp_path.glob("m.*")) == ["m.png", "m.safetensors"]
    model = load_model(path)
    assert model.card.voxel_size_um == (3.0, 0.5, 0.5)
    assert not model.card.starter

    truth = discs(5, [(y + 9, x + 5) for y, x in CENTRES])
    image = photograph(truth, seed=9)
    image = intensity_of(image).standardise(image)
    networks = build_network(model, BlebModel)
    found = find_sections(plane_logits(networks.network, image), model.card.threshold)
    assert len(np.unique(found)) - 1 == len(CENTRES)
    assert np.count_nonzero(found) == pytest.approx(np.count_nonzero(truth), rel=0.3)
    with torch.no_grad():
        padded = torch.from_numpy(np.pad(image, SCOUT_HALO_PX, "reflect"))[None, None]
        flagged = networks.scout(padded)[0, 0].numpy().repeat(8, 0).repeat(8, 1) > 0
    assert set(found[flagged]) >= set(found[found > 0])
    assert flagged.mean() < 0.8


def test_an_interrupted_training_keeps_a_model_and_resumes(data, tmp_path, monkeypatch):
    def train(name):
        options = {"start": "starter", "workers": 1, "settings": {"steps": 6, "batch": 1}}
        return volproc.train("blebs", data, tmp_path / name, **options)

    draw, calls = Crops.batch, iter(range(3, -1, -1))

    def interrupt_the_fourth(*arguments):
        if not next(calls):
            raise KeyboardInterrupt
        return draw(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Crops, "batch", interrupt_the_fourth)
        train("stopped")
    kept = load_model(tmp_path / "stopped")
    assert kept.card.training["finished"] is False
    assert build_network(kept, BlebModel).scout is None
    with pytest.raises(VolprocError, match="interrupted training on other"):
        volproc.train("blebs", data, tmp_path / "stopped", settings={"steps": 1})
    assert train("stopped")["resumed_at_step"] == 3
    assert train("straight")["validation"]["f1"] == 1  # which only the starter knows in six steps
    assert load_model(tmp_path / "stopped").sha256 == load_model(tmp_path / "straight").sha256
    with pytest.raises(VolprocError, match="--overwrite"):
        train("straight")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "--minutes"),
        ({"minutes": float("nan")}, "--minutes"),
        ({"seed": -1}, "--seed"),
        ({"device": "gpu"}, "cuda"),
        ({"start": "missing.safetensors"}, "no model file"),
        ({"settings": {"step": 5}}, "Did you mean 'steps'"),
        ({"settings": {"widths": "4,8"}, "start": "starter"}, "has widths"),
        ({"recipe": "nerve-profile"}, "no model of its own"),
        ({"data": "nowhere"}, "nothing at nowhere"),
    ],
)
def test_mistakes_are_named_before_training(data, tmp_path, options, message):
    with pytest.raises(VolprocError, match=message):
        volproc.train(**{"recipe": "blebs", "data": data, "output": tmp_path / "m", **options})
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_tight_outlines_stay_as_drawn_and_loose_ones_shrink():
    pixels = photograph(discs(5))
    (tight,), shrunk = bleb_masks([annotated(pixels, discs(5))], "auto")
    assert shrunk == 0
    np.testing.assert_array_equal(tight, discs(5) > 0)
    off_centre = discs(13, [(y + 3, x - 3) for y, x in CENTRES])
    (cores,), _ = bleb_masks([annotated(pixels, off_centre)], "auto")
    assert (cores & tight).sum() / (cores | tight).sum() > 0.8
    (kept,), _ = bleb_masks([annotated(pixels, off_centre)], "never")
    np.testing.assert_array_equal(kept, off_centre > 0)


def test_touching_outlines_stay_two_objects():
    labels = discs(6, [(50, 50), (50, 60)])
    (mask,), _ = bleb_masks([annotated(photograph(labels), labels)], "never")
    assert ndimage.label(mask, np.ones((3, 3)))[1] == 2


def pixel_values(planes):
    return {value for plane in planes for value in np.unique(plane.image)}


def test_animals_are_never_on_both_sides_of_the_split():
    planes = [annotated(np.full(Y.shape, i % 4), discs(5), f"animal{i % 4}") for i in range(12)]
    parts = split(planes, [discs(5) > 0] * 12, 0.1, seed=0)
    held = pixel_values(plane for plane, _ in parts.validation)
    assert len(held) == 1
    assert pixel_values(parts.training) == {0, 1, 2, 3} - held


def test_one_volume_is_split_at_the_same_place_in_every_plane():
    parts = split([annotated(X, discs(5))] * 3, [discs(5) > 0] * 3, 0.1, seed=0)
    held = pixel_values(plane for plane, _ in parts.validation)
    assert max(pixel_values(parts.training)) + 16 < min(held)


def test_a_single_object_cannot_be_split():
    labels = discs(5, [(60, 100)])
    with pytest.raises(VolprocError, match="too few"):
        split([annotated(X, labels)], [labels > 0], 0.1, seed=0)


def test_planes_at_another_scale_are_resampled():
    planes = [annotated(X, discs(5), pixel_um=size) for size in (0.5, 0.5, 0.52, 1.04, 0.52)]
    resampled, voxel_size_um = common_scale(planes)
    assert voxel_size_um == (None, 0.52, 0.52)
    assert [plane.labels.shape[1] for plane in resampled] == [256, 256, 256, 512, 256]


def test_the_loss_is_the_two_class_cross_entropy_on_aligned_crops():
    mask = discs(5)[:50, :70] > 0  # smaller than a crop
    crops = Crops([Plane.of(mask.astype(np.float32), mask)], degraded_share=0, misjudgement=0)
    images, targets, weights = map(torch.from_numpy, crops.batch(np.random.default_rng(0), 6))
    assert torch.equal(images[:, 0], targets)
    network = BlebNet()
    losses = torch.nn.functional.cross_entropy(network(images), targets.long(), reduction="none")
    torch.testing.assert_close(
        bleb_loss(network, images, targets, weights), (losses * weights).mean()
    )
