"""The shipped weights, through the whole recipe, on small volumes that they have not seen."""

import numpy as np
import pytest

import volproc
from volproc.kernels.matching import score_labels
from volproc.models.file import load_model
from volproc.simulate.nerve import simulate_nerve
from volproc.training.blebs_starter import STEPS, make_starter

NERVE = {"shape": (28, 192, 384), "fill": 0.6, "blebs_per_mvox": 50, "seed": 900}


def run(image, folder):
    return volproc.run("blebs", image, folder / "out.ome.zarr", model="starter", workers=1)


@pytest.fixture(scope="module")
def nerve():
    return simulate_nerve(**NERVE).arrays()


def test_it_finds_simulated_blebs_however_they_are_stored(nerve, tmp_path):
    image, truth = nerve
    found = np.asarray(run(image, tmp_path / "a").labels)
    assert score_labels(found, truth).f1 >= 0.9
    rescaled = (image * 1e-3 - 7).astype(np.float32)
    assert score_labels(np.asarray(run(rescaled, tmp_path / "b").labels), found).f1 >= 0.98


def test_it_finds_nothing_in_a_healthy_nerve_or_in_noise(tmp_path):
    healthy = simulate_nerve(**{**NERVE, "blebs_per_mvox": 0}).arrays()[0]
    assert run(healthy, tmp_path / "a").count == 0
    noise = np.random.default_rng(0).poisson(100, (12, 256, 256)).astype(np.uint16)
    assert run(noise, tmp_path / "b").count == 0


@pytest.mark.parametrize(("peak", "noise"), [(1000, 0), (60, 15), (20_000, 10)])
def test_it_counts_plain_spheres(peak, noise, tmp_path):
    z, y, x = np.ogrid[:32, :128, :256]
    image = np.random.default_rng(0).normal(200, noise, (32, 128, 256))
    for index, radius in enumerate((4, 6, 9, 13)):
        image += peak * ((z - 16) ** 2 + (y - 64) ** 2 + (x - 35 - 60 * index) ** 2 <= radius**2)
    assert run(image.astype(np.uint16), tmp_path).count == 4


def test_the_documented_command_describes_the_shipped_weights(tmp_path):
    shipped = load_model("starter").card
    assert shipped.starter
    assert shipped.training["steps"] == STEPS
    make_starter(tmp_path / "small.safetensors", steps=2)
    made = load_model(tmp_path / "small.safetensors").card
    assert made.architecture == shipped.architecture
