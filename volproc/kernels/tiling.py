"""Runs a function over a volume in tiles, so that the answer does not depend on the region asked.

Tiles are anchored to the volume's origin, and each is always given the same input. A tile's core
is what is kept of its output. Cores either abut, or overlap and are blended.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, Shape, ceil_div, round_up
from volproc.kernels.reach import Reach

_DEFAULT_TILE_PX = {2: (512, 512), 3: (64, 128, 128)}


@dataclass(frozen=True)
class AxisTiling:
    """How one axis is cut, in voxels. The defaults cut it into single planes."""

    size: int
    step: int = 1
    overlap: int = 0
    """How far a core reaches into the next."""
    halo: int = 0
    """How much of the output is thrown away on each side of a core."""
    crop: int = 0
    """How much less the function gives than it takes, on each side."""
    stride: int = 1
    remainder: int = 0
    """The lengths of outputs leave this remainder, when divided by `stride`."""
    min_length: int = 1
    """Outputs at the volume's edge are no shorter than this."""

    def tiles(self, start: int, stop: int) -> range:
        """The tiles whose cores touch a range."""
        count = max(ceil_div(self.size - self.overlap, self.step), 1)
        return range(
            max(start - self.overlap, 0) // self.step, min(ceil_div(stop, self.step), count)
        )

    def core(self, tile: int) -> tuple[int, int]:
        return tile * self.step, min((tile + 1) * self.step + self.overlap, self.size)

    def window(self, tile: int) -> tuple[int, int]:
        """Where the tile's output lies. It ends at the volume's edge wherever the stride allows."""
        start, stop = self.core(tile)
        stop = min(stop + self.halo, self.size)
        start = max(min(start - self.halo, round_up(stop - self.min_length, self.stride)), 0)
        length = max(stop - start, self.min_length)
        return start, start + round_up(length - self.remainder, self.stride) + self.remainder

    def weights(self, tile: int) -> np.ndarray:
        """The core's share of each voxel: linear ramps, which add up to 1 with its neighbours'."""
        start, stop = self.core(tile)
        weights = np.ones(stop - start, np.float32)
        ramp = (np.arange(self.overlap, dtype=np.float32) + 0.5) / max(self.overlap, 1)
        if start:
            weights[: self.overlap] = ramp
        if stop < self.size:
            weights[self.step :] = ramp[::-1]
        return weights


@dataclass(frozen=True)
class Tiling:
    axes: Sequence[AxisTiling]

    @property
    def kept_share(self) -> float:
        """How much of the input of a tile, away from the volume's edge, is new."""
        return math.prod(
            axis.step / (min(axis.step + axis.overlap + 2 * axis.halo, axis.size) + 2 * axis.crop)
            for axis in self.axes
        )

    def needed(self, box: Box) -> Box:
        """The part of the volume that `run` reads to compute `box`."""
        tiles = self._tiles(box)
        first, last = (self._input([along[end] for along in tiles]) for end in (0, -1))
        return Box(first.start, last.stop).clip([axis.size for axis in self.axes])

    def run(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        values: np.ndarray,
        box: Box,
        outputs: int,
    ) -> np.ndarray:
        """Compute `box` from `values`, which fill `needed(box)`. Channels come first in both."""
        held = self.needed(box)
        result = np.zeros((outputs, *box.shape), np.float32)
        for tile in itertools.product(*self._tiles(box)):
            given = self._input(tile).cut_mirrored(values, held)
            core, window = self._box(AxisTiling.core, tile), self._box(AxisTiling.window, tile)
            kept = core & box
            answer = function(given)[:, *kept.slices_in(window)]
            if any(axis.overlap for axis in self.axes):
                shares = zip(self.axes, tile, kept.slices_in(core), strict=True)
                answer = answer * math.prod(np.ix_(*(a.weights(i)[s] for a, i, s in shares)))
            result[:, *kept.slices_in(box)] += answer
        return result

    def _tiles(self, box: Box) -> list[range]:
        return list(map(AxisTiling.tiles, self.axes, box.start, box.stop))

    def _box(self, span: Callable[[AxisTiling, int], tuple[int, int]], tile: Sequence[int]) -> Box:
        return Box(*zip(*map(span, self.axes, tile), strict=True))

    def _input(self, tile: Sequence[int]) -> Box:
        return self._box(AxisTiling.window, tile).grow([axis.crop for axis in self.axes])


def plan_tiling(
    shape: Shape, reach: Reach, tile: Shape | None, halo: Shape | None, overlap: Shape | None
) -> Tiling:
    """Cut the last axes of `shape` into network inputs of about `tile`, halo included.

    By default the halo is the one measured. A network without one is blended over a quarter tile.
    """
    count = len(reach.probe)
    axes = [AxisTiling(size) for size in shape[:-count]]
    for axis, size in enumerate(shape[-count:]):
        crop, stride = reach.crop[axis], reach.stride[axis]
        aligned = stride if reach.halo else 1  # without a halo, tiles differ wherever they start
        inner = round_up(max((halo or reach.halo or reach.crop)[axis] - crop, 0), aligned)
        remainder = (reach.probe[axis] - 2 * crop) % stride
        if reach.fixed or tile:
            length = (tile if tile and not reach.fixed else reach.probe)[axis] - 2 * crop
        else:
            blended = overlap[axis] if overlap else 0
            length = max(_DEFAULT_TILE_PX[count][axis], 3 * inner + 2 * blended + 2 * stride)
        length -= (length - remainder) % stride
        shared = overlap[axis] if overlap else 0 if halo or reach.halo else length // 4
        step = (length - 2 * inner - shared) // aligned * aligned
        if step < max(shared, 1):
            least = 2 * (crop + inner) + shared + round_up(max(shared, 1), aligned)
            raise VolprocError(
                f"Tiles of {length + 2 * crop} px leave too little inside a halo of {crop + inner} "
                f"and an overlap of {shared}. Give a --tile of {round_up(least, stride)} or more, "
                "or a smaller --halo or --overlap."
            )
        if reach.halo:
            shortest = reach.probe[axis] - 2 * crop if crop else 1
        else:  # a sliver at the edge would have statistics of its own
            shortest = length if reach.fixed else min(length, size)
        if size <= length:
            step, shared = size, 0
        axes.append(AxisTiling(size, step, shared, inner, crop, stride, remainder, shortest))
    return Tiling(axes)
