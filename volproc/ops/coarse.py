"""A whole volume in memory, averaged into cells that are about as deep as they are wide."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from volproc.grid import BlockGrid, Box, Shape, ceil_div, fit_block, round_up
from volproc.io.omezarr import ZarrImage
from volproc.io.zarr_array import ZarrArray
from volproc.ops.intensity import Gather

_MAX_CELLS = 2**23
_MAX_READ_VOXELS = 2**27
_BLOCK_VOXELS = 2**23


@dataclass(frozen=True)
class Coarse:
    channels: np.ndarray
    """(c, z, y, x)."""
    factors: np.ndarray
    """The full voxels in a cell, on (z, y, x)."""


@dataclass(frozen=True)
class _Average:
    array: ZarrArray
    bins: Shape

    def __call__(self, box: Box) -> np.ndarray:
        return np.stack([self._mean(self.array.read(box, c)) for c in range(self.array.channels)])

    def _mean(self, values: np.ndarray) -> np.ndarray:
        for axis, step in enumerate(self.bins):
            if step > 1:
                rows = np.moveaxis(values, axis, 0)
                sums = rows[::step].astype(np.float32)
                for offset in range(1, step):
                    sums[: len(rows[offset::step])] += rows[offset::step]
                sums[:-1] /= step
                sums[-1] /= len(rows) - (len(sums) - 1) * step
                values = np.moveaxis(sums, 0, axis)
        return values[0].astype(np.float32)


def read_coarse(image: ZarrImage, gather: Gather) -> Coarse:
    """The image's shape and voxel size alone decide the cells."""
    sizes = [math.prod(level.array.shape) for level in image.levels]
    level = next((i for i, size in enumerate(sizes) if size <= _MAX_READ_VOXELS), len(sizes) - 1)
    array, factors = image.levels[level].array, np.array(image.factors(level)[1:])
    voxel_um, steps = factors * np.array(image.info.voxel_size_um), np.ones(3, int)
    while math.prod(map(ceil_div, array.shape[1:], steps.tolist())) > _MAX_CELLS:
        steps[np.argmin((steps + 0.5) * voxel_um)] += 1
    bins = (1, *steps.tolist())
    unit = tuple(map(round_up, array.chunk, bins))
    boxes = list(BlockGrid(array.shape, fit_block(array.shape, unit, _BLOCK_VOXELS, (3, 2, 1))))
    channels = np.empty((array.channels, *Box.of(array.shape).coarsen(bins).shape[1:]), np.float32)
    for box, means in zip(boxes, gather(_Average(array, bins), boxes), strict=True):
        channels[:, *box.coarsen(bins).slices[1:]] = means
    return Coarse(channels, factors * steps)
