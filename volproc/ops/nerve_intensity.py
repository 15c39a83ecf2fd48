"""Measures each channel in each stretch of a nerve, on the image's own voxels.

Beside the sums it keeps a histogram, so that a report can apply one threshold to a whole study.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from volproc.engine.job import Job
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid, Box
from volproc.io.location import Location
from volproc.io.named_arrays import encode_arrays, read_arrays
from volproc.io.omezarr import ZarrImage
from volproc.ops.nerve import Nerve
from volproc.ops.pyramid import default_block, default_chunk

_STAGE = "intensity"
_BLOCK_VOXELS = 2**23
_ENOUGH_VOXELS = 2**25
_LEVEL_SHIFT = 20
"""A float32's leading bits are its level: eight to each doubling."""
_LEVELS = 2**31 >> _LEVEL_SHIFT


@dataclass(frozen=True)
class Intensities:
    """Each is (channels, bins)."""

    voxels: np.ndarray
    total: np.ndarray
    """Of the intensities less the background."""
    bright: np.ndarray
    histogram: np.ndarray
    """It has the levels as a third axis."""


def level_floors(levels: np.ndarray) -> np.ndarray:
    """The lowest intensity of each level. Level 0 also has all that is below the background."""
    return (levels.astype(np.int32) << _LEVEL_SHIFT).view(np.float32).astype(np.float64)


@dataclass(frozen=True)
class _MeasureBlock:
    image: ZarrImage
    factors: np.ndarray
    step: int
    backgrounds: np.ndarray
    thresholds: np.ndarray
    grid: BlockGrid
    folder: Location

    def picks(self, box: Box) -> list[np.ndarray]:
        """The voxels that are measured, on (z, y, x). They are anchored to the origin."""
        ends = zip(box.start[1:], box.stop[1:], (1, self.step, self.step), strict=True)
        return [np.arange(start + -start % step, stop, step) for start, stop, step in ends]

    def cells(self, box: Box) -> list[np.ndarray]:
        return [
            ((at + 0.5) / f).astype(int)
            for at, f in zip(self.picks(box), self.factors, strict=True)
        ]

    def __call__(self, box: Box, cell_bins: np.ndarray) -> Outcome:
        for axis, cells in enumerate(self.cells(box)):
            cell_bins = cell_bins.take(cells - cells[0], axis, mode="clip")
        inside = cell_bins >= 0
        present, bins = np.unique(cell_bins[inside], return_inverse=True)
        _, y, x = (at[0] - start for at, start in zip(self.picks(box), box.start[1:], strict=True))
        measures = []
        for channel, background in enumerate(self.backgrounds):
            pixels = self.image.read(box, channel)[0, :, y :: self.step, x :: self.step]
            values = pixels[inside] - np.float64(background)
            finite = np.isfinite(values)
            measures.append(
                _measure(values[finite], bins[finite], len(present), self.thresholds[channel])
            )
        arrays = {name: np.stack([m[name] for m in measures]) for name in measures[0]}
        file = self.folder / self.grid.index(box)
        return Outcome({file.url: encode_arrays(sums=arrays, bins={"present": present})}, True)


def _measure(values: np.ndarray, bins: np.ndarray, count: int, threshold: float) -> dict:
    levels = values.astype(np.float32).view(np.int32).clip(0) >> _LEVEL_SHIFT
    histogram = np.bincount(bins * _LEVELS + levels, minlength=count * _LEVELS).reshape(count, -1)
    return {
        "voxels": histogram.sum(axis=1),
        "total": np.bincount(bins, values, count),
        "bright": np.bincount(bins[values >= threshold], minlength=count),
        "histogram": histogram,
    }


def measure_intensities(
    job: Job,
    image: ZarrImage,
    nerve: Nerve,
    bins: np.ndarray,
    count: int,
    backgrounds: np.ndarray,
    thresholds: np.ndarray,
    fingerprint: str,
) -> Intensities:
    """`bins` has one of `count` bins for each cell of the nerve. A large nerve is sampled."""
    shape, solid = image.info.shape, nerve.solid
    factors = solid.cell_um / np.array(image.info.voxel_size_um)
    step = max(int(math.sqrt(len(bins) * factors.prod() / _ENOUGH_VOXELS)), 1)
    bin_map = np.full(solid.mask.shape, -1, np.int16)
    bin_map[solid.mask] = bins
    # The blocks are never the user's: sums of floats depend on their order.
    grid = BlockGrid(shape, default_block(shape, default_chunk(shape), _BLOCK_VOXELS))
    task = _MeasureBlock(image, factors, step, backgrounds, thresholds, grid, job.folder(_STAGE))

    def bins_of(index: int) -> np.ndarray:
        cells = task.cells(grid.box(index))
        return bin_map[tuple(slice(c[0], c[-1] + 1) if len(c) else slice(0) for c in cells)]

    blocks = [index for index in range(len(grid)) if (bins_of(index) >= 0).any()]
    job.run(Stage(_STAGE, grid, task, fingerprint, only=blocks, payload=bins_of))
    sums = {name: np.zeros((len(backgrounds), count)) for name in ("voxels", "total", "bright")}
    sums["histogram"] = np.zeros((len(backgrounds), count, _LEVELS), np.int64)
    for index in blocks:
        block = read_arrays(task.folder / index)
        for name, values in block["sums"].items():
            sums[name][:, block["bins"]["present"]] += values
    return Intensities(**sums)
