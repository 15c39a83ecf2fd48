"""Boxes and block grids, in voxels. No I/O.

Stages work in four dimensions, (t, z, y, x), whichever of them an image really has.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Shape = tuple[int, ...]


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def nearest_indices(indices: np.ndarray, count: int, size: int) -> np.ndarray:
    """Where the middles of some of `count` equal parts lie on an axis of `size`."""
    return (2 * indices + 1) * size // (2 * count)


def spread_indices(size: int, count: int) -> list[int]:
    """The middles of `count` equal parts of an axis, or all of it if it is shorter.

    >>> spread_indices(100, 4), spread_indices(2, 4)
    ([12, 37, 62, 87], [0, 1])
    """
    count = min(count, size)
    return nearest_indices(np.arange(count), max(count, 1), size).tolist()


@dataclass(frozen=True)
class Box:
    """A half-open region. It may reach outside a volume, as a halo does."""

    start: Shape
    stop: Shape

    @classmethod
    def of(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def at(cls, start: Sequence[int], shape: Sequence[int]) -> Box:
        return cls(tuple(start), tuple(a + n for a, n in zip(start, shape, strict=True)))

    @classmethod
    def spanning(cls, spans: Sequence[slice | range]) -> Box:
        return cls(tuple(span.start for span in spans), tuple(span.stop for span in spans))

    @property
    def shape(self) -> Shape:
        return tuple(max(b - a, 0) for a, b in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def grow(self, halo: Sequence[int]) -> Box:
        return Box(
            tuple(a - h for a, h in zip(self.start, halo, strict=True)),
            tuple(b + h for b, h in zip(self.stop, halo, strict=True)),
        )

    def __and__(self, other: Box) -> Box:
        start = tuple(map(max, self.start, other.start))
        return Box(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def clip(self, shape: Sequence[int]) -> Box:
        return self & Box.of(shape)

    def scale(self, factors: Sequence[int]) -> Box:
        """The same region on a grid that is finer by `factors`."""
        return Box(
            tuple(a * f for a, f in zip(self.start, factors, strict=True)),
            tuple(b * f for b, f in zip(self.stop, factors, strict=True)),
        )

    def coarsen(self, factors: Sequence[int]) -> Box:
        """The cells that this region touches on a grid that is coarser by `factors`."""
        return Box(
            tuple(a // f for a, f in zip(self.start, factors, strict=True)),
            tuple(map(ceil_div, self.stop, factors)),
        )

    def slices_in(self, outer: Box) -> tuple[slice, ...]:
        """Where this region lies in an array that holds `outer`."""
        return tuple(
            slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, outer.start, strict=True)
        )

    def read_mirrored(self, read: Callable[[Box], np.ndarray], shape: Sequence[int]) -> np.ndarray:
        """Read this region of a volume that is mirrored at its border. Leading axes are kept.

        >>> Box((-2,), (3,)).read_mirrored(lambda inside: np.arange(9)[inside.slices], (9,))
        array([2, 1, 0, 1, 2])
        """
        inside = self.clip(shape)
        values = read(inside)
        if inside == self:
            return values
        places = zip(inside.slices_in(self), self.shape, strict=True)
        widths = [(place.start, side - place.stop) for place, side in places]
        return np.pad(values, [(0, 0)] * (values.ndim - len(widths)) + widths, "reflect")

    def cut_mirrored(self, values: np.ndarray, held: Box | None = None) -> np.ndarray:
        """The same, from an array that fills `held`, or else the whole volume."""
        held = held or Box.of(values.shape[-len(self.start) :])
        leading = (slice(None),) * (values.ndim - len(self.start))
        return self.relative_to(held).read_mirrored(
            lambda inside: values[leading + inside.slices], held.shape
        )

    def relative_to(self, outer: Box) -> Box:
        return Box.spanning(self.slices_in(outer))

    def cells(self) -> Iterator[Shape]:
        """Every position in the box, in raster order."""
        return itertools.product(*map(range, self.start, self.stop))

    def tiles(self, tile: Sequence[int]) -> Iterator[Box]:
        """The whole tiles, anchored to the origin, that this region touches."""
        for cell in self.coarsen(tile).cells():
            yield Box.at([i * n for i, n in zip(cell, tile, strict=True)], tile)


@dataclass(frozen=True)
class BlockGrid:
    """A volume cut into blocks, numbered in raster order. Edge blocks are cut short.

    >>> grid = BlockGrid((5, 10), (4, 4))
    >>> len(grid), grid.box(5)
    (6, Box(start=(4, 8), stop=(5, 10)))
    """

    shape: Shape
    block: Shape

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.block))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __iter__(self) -> Iterator[Box]:
        return map(self.box, range(len(self)))

    def box(self, index: int) -> Box:
        start: list[int] = []
        for count, step in zip(self.counts[::-1], self.block[::-1], strict=True):
            index, position = divmod(int(index), count)
            start.insert(0, position * step)
        return Box.at(start, self.block).clip(self.shape)

    def index(self, box: Box) -> int:
        """The block that holds the first voxel of `box`."""
        return self._flatten(box.coarsen(self.block).start)

    def touching(self, box: Box) -> list[int]:
        """The blocks that share a voxel with `box`."""
        inside = box.clip(self.shape)
        if not inside.size:
            return []
        return [self._flatten(cell) for cell in inside.coarsen(self.block).cells()]

    def voxels_in(self, indices: np.ndarray) -> int:
        """How many voxels the given blocks hold."""
        cells = np.unravel_index(indices, self.counts)
        sides = [
            np.minimum(step, size - cell * step)
            for cell, step, size in zip(cells, self.block, self.shape, strict=True)
        ]
        return int(np.prod(sides, axis=0).sum())

    def _flatten(self, cell: Shape) -> int:
        index = 0
        for position, count in zip(cell, self.counts, strict=True):
            index = index * count + position
        return index


def fit_block(shape: Shape, unit: Shape, max_voxels: int, order: Sequence[int]) -> Shape:
    """Double `unit` along the axes of `order`, in turn, while it holds at most `max_voxels`.

    >>> fit_block((1, 100, 900, 5000), (1, 8, 256, 256), 2**24, order=(2, 3))
    (1, 8, 1024, 2048)
    """
    block = list(unit)
    while True:
        before = list(block)
        for axis in order:
            grown = list(block)
            grown[axis] = min(2 * block[axis], round_up(shape[axis], unit[axis]))
            if math.prod(map(min, grown, shape)) <= max_voxels:
                block = grown
        if block == before:
            return tuple(block)
