"""Maximum projections of a whole volume, from a level of its pyramid that is quick to read."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from volproc.grid import BlockGrid, Box, ceil_div, fit_block
from volproc.io.location import usable_cores
from volproc.io.omezarr import ZarrImage
from volproc.reporting.pictures import MAX_SIDE_PX

_QUICK_VOXELS = 2**27
MAX_READ_VOXELS = 2**31
_BLOCK_VOXELS = 2**23


@dataclass(frozen=True)
class Projection:
    top: np.ndarray
    """(y, x)."""
    side: np.ndarray
    """(z, x)."""
    factors: np.ndarray
    """The full voxels in one of its pixels, on (z, y, x)."""


def _level_for(image: ZarrImage, max_side_px: int) -> int:
    for index, level in enumerate(image.levels):
        shape = level.array.shape[1:]
        if math.prod(shape) <= _QUICK_VOXELS and max(shape[1:]) <= 1.5 * max_side_px:
            return index
    return len(image.levels) - 1


def readable_planes(image: ZarrImage) -> range:
    """All the planes or, of a vast image with no pyramid, the middle ones."""
    depth = image.info.shape[1]
    count = ceil_div(depth * MAX_READ_VOXELS, math.prod(image.levels[-1].array.shape[1:]))
    return range(max(depth - count, 0) // 2, min((depth + count) // 2, depth))


def project(
    image: ZarrImage, channel: int, t: int, planes: range, max_side_px: int = MAX_SIDE_PX
) -> Projection:
    """Project some planes of one time point."""
    level = _level_for(image, max_side_px)
    array, factors = image.levels[level].array, np.array(image.factors(level)[1:])
    _, depth, height, width = array.shape
    first = min(int(planes.start / factors[0]), depth - 1)
    stop = min(math.ceil(planes.stop / factors[0]), depth)
    step = max(max(height, width) // max_side_px, 1)
    wanted = Box((t, first, 0, 0), (t + 1, stop, height, width))
    unit = (1, array.chunk[1], *(ceil_div(n, step) * step for n in array.chunk[2:]))
    grid = BlockGrid(array.shape, fit_block(array.shape, unit, _BLOCK_VOXELS, (3, 2)))

    def pooled(values: np.ndarray, axis: int) -> np.ndarray:
        return np.fmax.reduceat(values, np.arange(0, values.shape[axis], step), axis)

    def project_block(index: int) -> tuple[Box, np.ndarray, np.ndarray]:
        box = grid.box(index) & wanted
        values = array.read(box, channel)[0]
        top, side = (pooled(np.fmax.reduce(values, axis), 1) for axis in (0, 1))
        return box.coarsen((1, 1, step, step)), pooled(top, 0), side

    whole = wanted.coarsen((1, 1, step, step))
    top, side = np.full(whole.shape[2:], np.nan), np.full(whole.shape[1::2], np.nan)
    with ThreadPoolExecutor(usable_cores()) as pool:
        for box, block_top, block_side in pool.map(project_block, grid.touching(wanted)):
            _, z, y, x = box.slices_in(whole)
            top[y, x], side[z, x] = np.fmax(top[y, x], block_top), np.fmax(side[z, x], block_side)
    return Projection(top, side, factors * (1, step, step))
