"""Teaches a scout to flag the cells in which one BlebNet finds something.

No annotation is needed: the targets are that network's own output.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from volproc.grid import Box
from volproc.kernels.outlines import CROSS
from volproc.models.blebnet import SCOUT_CELL_PX, SCOUT_HALO_PX, BlebNet, Scout, threshold_logit
from volproc.training import augment
from volproc.training.blebs_network import plane_logits
from volproc.training.budget import Budget
from volproc.training.loop import Schedule, fit
from volproc.training.step import to_tensor

Draw = Callable[[np.random.Generator, int], np.ndarray]
"""Gives a random standardised square of some size."""

RECALL = 0.997
_CELLS = 18
_BATCH = 16
_HELD_OUT_EVERY = 4
_MISS_WEIGHT = 8.0
_IMITATION_WEIGHT = 0.03
_FEW_REGIONS_MARGIN = 1.0


@dataclass(frozen=True)
class _Lesson:
    binned: np.ndarray
    """The scout's input."""
    peaks: np.ndarray
    """For each cell, how far above the threshold is the highest pixel that survives the opening."""
    regions: list[np.ndarray]
    """The cells of each object that lies wholly inside."""


def distil(
    scout: Scout,
    network: BlebNet,
    threshold: float,
    varied: Draw,
    typical: Draw,
    *,
    lessons: int,
    steps: int | None,
    budget: Budget,
    seed: int,
    learning_rate: float = 5e-3,
) -> dict[str, float]:
    """Train `scout`, and shift its output so that logit 0 catches `RECALL` of the objects.

    It learns from `varied` squares, and the shift is measured on `typical` ones. Gives the number
    of objects in those, and the share of their cells that is flagged.
    """
    device = network.head.weight.device
    rng, gathering = np.random.default_rng([seed, 1]), budget.share(0.35)
    gathered: list[_Lesson] = []
    while len(gathered) < lessons and (gathering.left_s or len(gathered) < _HELD_OUT_EVERY):
        draw = varied if len(gathered) % _HELD_OUT_EVERY else typical
        gathered.append(_lesson(network, threshold, draw, rng))
    held_out = gathered[::_HELD_OUT_EVERY]
    del gathered[::_HELD_OUT_EVERY]

    def batches(rng: np.random.Generator, step: int) -> list[np.ndarray]:
        chosen = [gathered[index] for index in rng.integers(len(gathered), size=_BATCH)]
        images, peaks = zip(*(augment.turn(rng, c.binned, c.peaks) for c in chosen), strict=True)
        return [np.array(images, np.float32)[:, None], np.array(peaks)]

    def assess(scout: nn.Module) -> dict[str, float]:
        assert isinstance(scout, Scout)
        pieces = [held_out[i : i + _BATCH] for i in range(0, len(held_out), _BATCH)]
        inputs = (np.array([c.binned for c in piece], np.float32)[:, None] for piece in pieces)
        logits = torch.cat([scout.from_binned(to_tensor(a, device)).cpu() for a in inputs])[:, 0]
        found = [
            cells.ravel()[region].max()
            for cells, lesson in zip(logits.numpy(), held_out, strict=True)
            for region in lesson.regions
        ]
        cut_off = float(np.quantile(found or [0], 1 - RECALL))
        if len(found) * (1 - RECALL) < 1:  # too few to have met the faintest
            cut_off = min(cut_off, 0) - _FEW_REGIONS_MARGIN
        return {
            "loss": float(_miss_loss(logits, torch.tensor(np.array([c.peaks for c in held_out])))),
            "flagged": float((logits > cut_off).float().mean()),
            "cut_off": cut_off,
            "objects": len(found),
        }

    def loss(scout: Scout, binned: Tensor, peaks: Tensor) -> Tensor:
        return _miss_loss(scout.from_binned(binned)[:, 0], peaks)

    schedule = Schedule(steps, learning_rate, preconditioned=True, betas=(0.95, 0.99), seed=seed)
    scores = fit(
        scout, batches, loss, assess, schedule, budget=budget, device=device, title="scout"
    ).scores
    *_, last_bias = scout.parameters()
    last_bias.data -= scores["cut_off"]
    return {"objects": scores["objects"], "flagged": scores["flagged"]}


def _miss_loss(logits: Tensor, peaks: Tensor) -> Tensor:
    """Ask for one flag on each object, and none far from any: cells beside one cost nothing."""
    nearby = _highest_nearby(peaks)
    best = _highest_nearby(torch.where((peaks > 0) | (peaks == nearby), logits, -torch.inf))
    missed = torch.sigmoid(peaks) * functional.softplus(
        -torch.where(peaks == nearby, best, torch.inf)
    )
    wasted = torch.sigmoid(-nearby) * functional.softplus(logits)
    # Objects are few. Imitating the network's near misses gives a signal in every cell.
    imitation = functional.smooth_l1_loss(logits, (0.7 * peaks + 2).clamp(-8, 4))
    return (_MISS_WEIGHT * missed + wasted).mean() + _IMITATION_WEIGHT * imitation


def _highest_nearby(cells: Tensor) -> Tensor:
    return functional.max_pool2d(cells, 3, stride=1, padding=1)


def _lesson(network: BlebNet, threshold: float, draw: Draw, rng: np.random.Generator) -> _Lesson:
    size_px, halo_px = _CELLS * SCOUT_CELL_PX, max(network.halo_px, SCOUT_HALO_PX)
    image = draw(rng, size_px + 2 * halo_px)
    centre = Box.at((halo_px, halo_px), (size_px, size_px))
    seeds = cv2.erode(plane_logits(network, image, centre) - threshold_logit(threshold), CROSS)
    peaks = seeds.reshape(_CELLS, SCOUT_CELL_PX, _CELLS, SCOUT_CELL_PX).max(axis=(1, 3))
    count, labels = cv2.connectedComponents(cv2.dilate((seeds > 0).view(np.uint8), CROSS))
    cut = set(np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]).tolist())
    y, x = np.nonzero(labels)
    cells, owners = y // SCOUT_CELL_PX * _CELLS + x // SCOUT_CELL_PX, labels[y, x]
    regions = [np.unique(cells[owners == label]) for label in range(1, count) if label not in cut]
    seen = image[centre.grow((SCOUT_HALO_PX, SCOUT_HALO_PX)).slices]
    binned = cv2.resize(seen, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return _Lesson(binned.astype(np.float16), peaks, regions)
