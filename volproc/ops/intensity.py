"""Measures a volume's tissue from a sample that its shape and its voxels alone decide."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from volproc.grid import BlockGrid, Box
from volproc.io.image import Channel
from volproc.kernels.intensity import Intensity, is_tissue, summarise_cells, tissue_intensity

_BOX = (1, 64, 256, 256)
"""Samples come in deep boxes, since reading one plane of a chunk costs as much as all of it."""
_PLANES_A_BOX = 8
_FIRST_BOXES = 48
_MAX_BOXES = 768
_ENOUGH_TISSUE_CELLS = 4096

Gather = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]


@dataclass(frozen=True)
class Survey:
    intensity: Intensity
    boxes: list[Box]
    """Those that were sampled, the ones with the most tissue first."""


def read_sample(channel: Channel, box: Box) -> np.ndarray:
    """Evenly spaced planes of a box."""
    step = max(box.shape[1] // _PLANES_A_BOX, 1)
    return channel.read(box)[0, step // 2 :: step]


def _summarise(channel: Channel, box: Box) -> np.ndarray:
    return summarise_cells(read_sample(channel, box))


def spread_out(grid: BlockGrid, count: int) -> list[Box]:
    """Blocks in an order of which every beginning is spread evenly through the volume."""
    steps = 1.1673039782614187 ** -np.arange(1, 5)  # the golden ratio's kin in four dimensions
    cells = (0.5 + np.arange(8 * count)[:, None] * steps) % 1 * grid.counts
    order = np.asarray(np.ravel_multi_index(tuple(cells.astype(int).T), grid.counts)).tolist()
    return [grid.box(i) for i in dict.fromkeys([*order, *range(min(len(grid), count))])][:count]


def survey_tissue(channel: Channel, gather: Gather | None = None) -> Survey:
    """Sample more and more of the volume, until there is enough tissue to measure."""
    gather = gather or (lambda function, items: list(map(function, items)))
    boxes = spread_out(BlockGrid(channel.shape, _BOX), _MAX_BOXES)
    samples: list[np.ndarray] = []
    while True:
        more = boxes[len(samples) : max(2 * len(samples), _FIRST_BOXES)]
        samples += gather(partial(_summarise, channel), more)
        cells = np.concatenate(samples)
        tissue = is_tissue(cells)
        if tissue.sum() >= _ENOUGH_TISSUE_CELLS or len(samples) == len(boxes):
            break
    box_of_cell = np.repeat(np.arange(len(samples)), list(map(len, samples)))
    structure = np.bincount(box_of_cell, cells["structure"] * (tissue + 1e-3), len(samples))
    order = np.argsort(-structure, kind="stable")
    return Survey(tissue_intensity(cells), [boxes[index] for index in order])
