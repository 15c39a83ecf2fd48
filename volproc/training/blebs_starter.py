"""Makes the starter weights, from simulations alone.

python -m volproc.training.blebs_starter volproc/models/starter.safetensors
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from volproc.grid import Box
from volproc.io.fingerprint import digest
from volproc.kernels.intensity import intensity_of
from volproc.models.blebnet import BlebModel
from volproc.models.file import Model, ModelCard
from volproc.models.weights import weights_of
from volproc.simulate.nerve import simulate_nerve
from volproc.simulate.nerve_planes import random_plane
from volproc.training.blebs import blebnet_schedule
from volproc.training.blebs_crops import Crops, Plane
from volproc.training.blebs_network import Validation, bleb_loss, start_from_background
from volproc.training.blebs_scout import distil
from volproc.training.budget import Budget
from volproc.training.checkpoint import Checkpoint
from volproc.training.loop import fit

ARCHITECTURE = {"widths": (10, 20, 30), "scout_widths": (16, 32, 16, 16)}
STEPS = 16_000
SEED = 0
THRESHOLD = 0.78
"""Higher than these crowded planes would choose: in real tissue most bright spots are no blebs."""
_BATCH = 8
_STEPS_PER_PLANE = 3
_FIRST_NERVE_SEED = 1_000_000
"""Scores and benchmarks use smaller seeds."""


def make_starter(output: Path, steps: int = STEPS) -> Model:
    """Train for `steps`, and write the model. If it is interrupted, call it again."""
    planes = [
        Plane.of(*random_plane(np.random.default_rng([SEED, 3, index])))
        for index in range(steps // _STEPS_PER_PLANE + 2)
    ]
    held_out = len(planes) // 40 + 1
    validation = Validation([(plane, Box.of(plane.image.shape)) for plane in planes[:held_out]])
    crops = Crops(planes[held_out:], degraded_share=0, misjudgement=0.8)
    torch.manual_seed(SEED)
    model = BlebModel(**ARCHITECTURE)
    start_from_background(model.network)
    checkpoint = Checkpoint.beside(output, digest(ARCHITECTURE, steps, SEED))
    fit(
        model.network,
        lambda rng, _: crops.batch(rng, _BATCH),
        bleb_loss,
        validation,
        blebnet_schedule(steps, 4e-3, SEED),
        checkpoint=checkpoint,
        title="BlebNet",
    )
    score = validation.score(validation.logits(model.network), THRESHOLD)
    nerves = [_nerve_planes(index) for index in range(steps // 500 + 2)]
    met = Crops([p for nerve in nerves[1::2] + nerves[2::4] for p in nerve], degraded_share=0)
    unmet = Crops([p for nerve in nerves[::4] for p in nerve], degraded_share=0, misjudgement=0.2)
    assert model.scout is not None
    scout = distil(
        model.scout,
        model.network,
        THRESHOLD,
        lambda rng, size_px: (crops if rng.random() < 0.35 else met).draw(rng, size_px)[0],
        lambda rng, size_px: unmet.draw(rng, size_px)[0],
        lessons=steps // 2 + 4,
        steps=steps * 3 // 4 + 1,
        budget=Budget(),
        seed=SEED,
    )
    scores = {"precision": score.precision, "recall": score.recall, "f1": score.f1}
    card = ModelCard(
        "blebs",
        ARCHITECTURE,
        THRESHOLD,
        scores={**scores, "objects": score.true, "scout": scout, "data": "simulated planes"},
        training={"data": "simulated planes", "planes": len(planes), "steps": steps, "seed": SEED},
        starter=True,
    )
    starter = Model(card, weights_of(model))
    starter.save(output)
    checkpoint.discard()
    return starter


def _nerve_planes(index: int) -> list[Plane]:
    """Planes of a whole nerve, where blebs are rare and fade out: what the scout mostly meets."""
    rng = np.random.default_rng([SEED, 4, index])
    image, labels = simulate_nerve(
        shape=(24, 384, 384),
        seed=_FIRST_NERVE_SEED + index,
        solid=bool(rng.random() < 0.4),
        fill=rng.uniform(0.3, 0.7),
        blebs_per_mvox=rng.uniform(5, 40),
        bleb_contrast=(rng.uniform(0.5, 1), rng.uniform(1.5, 5)),
        fibre_contrast=rng.uniform(0.1, 0.35),
        fibre_width_px=rng.uniform(1.5, 4),
        rim_photons=np.exp(rng.uniform(3, 6)),
        stripes=rng.uniform(0, 0.4),
    ).arrays()
    intensity = intensity_of(image)
    return [Plane.of(intensity.standardise(image[z]), labels[z]) for z in range(1, 24, 2)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    print(make_starter(arguments.output, arguments.steps).card)
