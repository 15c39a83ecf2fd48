"""Masks as runs of voxels along x, so that work follows the objects and not the empty space.

A voxel's *key* is its place in the raster order of the whole volume. Rows, planes and time points
are padded, so adding a stride to a key steps to a neighbour and never wraps round. Keys mean the
same in every block, so the code that labels a block also joins two.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from volproc.grid import BlockGrid, Box, Shape

_PAD = 2
_BATCH_VOXELS = 2**20
_BATCH_KEYS = 2**16
# The earlier rows that a run can touch: (z step, y step, whether a diagonal in x counts).
NEIGHBOUR_ROWS = {
    4: [(0, -1, 0)],
    8: [(0, -1, 1)],
    6: [(0, -1, 0), (-1, 0, 0)],
    18: [(0, -1, 1), (-1, 0, 1), (-1, -1, 0), (-1, 1, 0)],
    26: [(0, -1, 1), (-1, 0, 1), (-1, -1, 1), (-1, 1, 1)],
}


@dataclass(frozen=True)
class Raster:
    """Converts between keys and the (t, z, y, x) of a volume of this shape."""

    shape: Shape

    @cached_property
    def strides(self) -> Shape:
        _, depth, height, width = (size + _PAD for size in self.shape)
        return (depth * height * width, height * width, width, 1)

    def keys(self, position: Sequence[np.ndarray | int]) -> np.ndarray:
        return np.asarray(sum(p * s for p, s in zip(position, self.strides, strict=True)))

    def position(self, keys: np.ndarray) -> list[np.ndarray]:
        position = []
        for stride in self.strides[:-1]:
            position.append(keys // stride)
            keys = keys - position[-1] * stride
        return [*position, keys]

    def blocks(self, keys: np.ndarray, grid: BlockGrid) -> np.ndarray:
        """The block that holds each key."""
        blocks = np.empty(len(keys), np.int32)
        # In batches, since the coordinator asks this of every object.
        for first in range(0, len(keys), _BATCH_KEYS):
            position = self.position(keys[first : first + _BATCH_KEYS])
            cells = [p // side for p, side in zip(position, grid.block, strict=True)]
            blocks[first : first + _BATCH_KEYS] = np.ravel_multi_index(cells, grid.counts)
        return blocks


@dataclass(frozen=True)
class Runs:
    """Half-open ranges of keys, sorted and disjoint, each with a non-zero value."""

    raster: Raster
    start: np.ndarray
    stop: np.ndarray
    value: np.ndarray

    @classmethod
    def of_array(cls, values: np.ndarray, box: Box, raster: Raster) -> Runs:
        """The runs of equal, non-zero values in an array that fills `box`."""
        rows = values.reshape(-1, values.shape[-1])
        occupied = np.flatnonzero(rows.any(axis=1))
        return cls.of_rows(rows[occupied], occupied, box, raster)

    @classmethod
    def of_rows(cls, rows: np.ndarray, numbers: np.ndarray, box: Box, raster: Raster) -> Runs:
        """The same, given only some rows of the array and their numbers."""
        width = rows.shape[1] + 1
        flat = np.zeros(len(rows) * width + 1, rows.dtype)
        flat[1:].reshape(len(rows), width)[:, :-1] = rows
        edges = np.flatnonzero(flat[1:] != flat[:-1])
        opening = np.flatnonzero(flat[1:][edges])
        first, length = edges[opening], edges[opening + 1] - edges[opening]
        row_keys = raster.keys([*np.unravel_index(numbers, box.shape[:3]), 0])
        row = first // width
        start = row_keys[row] + (first - row * width) + raster.keys(box.start)
        return cls(raster, start, start + length, flat[1:][first].astype(np.int64))

    @classmethod
    def merged(cls, parts: Sequence[Runs]) -> Runs:
        """Put together runs that do not overlap."""
        start, stop, value = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("start", "stop", "value")
        )
        return cls(parts[0].raster, start, stop, value)[np.argsort(start, kind="stable")]

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: np.ndarray | slice) -> Runs:
        return Runs(self.raster, self.start[which], self.stop[which], self.value[which])

    def with_values(self, value: np.ndarray) -> Runs:
        return Runs(self.raster, self.start, self.stop, value)

    @cached_property
    def position(self) -> list[np.ndarray]:
        """The (t, z, y, x) of each run's first voxel."""
        return self.raster.position(self.start)

    @cached_property
    def length(self) -> np.ndarray:
        return self.stop - self.start

    def bounds(self) -> Box:
        last = [*self.position[:3], self.position[3] + self.length - 1]
        return Box(
            tuple(int(p.min()) for p in self.position), tuple(int(p.max()) + 1 for p in last)
        )

    def clip(self, box: Box) -> Runs:
        x = self.position[3]
        start = self.start + np.maximum(box.start[3] - x, 0)
        stop = np.minimum(self.stop, self.start - x + box.stop[3])
        inside = start < stop
        for axis in range(3):
            position = self.position[axis]
            inside &= (box.start[axis] <= position) & (position < box.stop[axis])
        return Runs(self.raster, start, stop, self.value)[inside]

    def on_faces(self, box: Box) -> np.ndarray:
        """Which runs lie on a face that `box` shares with another block."""
        last = [*self.position[:3], self.position[3] + self.length - 1]
        found = np.zeros(len(self), bool)
        for axis in (1, 2, 3):
            if box.start[axis] > 0:
                found |= self.position[axis] == box.start[axis]
            if box.stop[axis] < self.raster.shape[axis]:
                found |= last[axis] == box.stop[axis] - 1
        return found

    def cells(self, cell: Shape, box: Box) -> list[Box]:
        """Boxes within `box` that cover the runs, made of whole cells anchored to the origin."""
        cover = box.coarsen(cell)
        index = [p // n - a for p, n, a in zip(self.position, cell, cover.start, strict=True)]
        last_x = (self.position[3] + self.length - 1) // cell[3] - cover.start[3]
        touched = np.zeros(cover.shape, bool)
        flat = np.asarray(np.ravel_multi_index(index, cover.shape))
        touched.ravel()[expand_ranges(flat, last_x - index[3] + 1)] = True
        if touched.mean() > 0.7:
            return [box]
        spans = Runs.of_array(touched, cover, Raster(cover.stop))
        return [
            Box.at(start, (1, 1, 1, length)).scale(cell) & box
            for *start, length in np.column_stack([*spans.position, spans.length]).tolist()
        ]

    def voxels(self, box: Box) -> Iterator[tuple[slice, np.ndarray]]:
        """Batches of runs, each with its voxels' flat indices in an array that fills `box`."""
        offsets = [p - a for p, a in zip(self.position, box.start, strict=True)]
        flat = np.asarray(np.ravel_multi_index(offsets, box.shape))
        batch = np.cumsum(self.length) // _BATCH_VOXELS
        cuts = [0, *(np.flatnonzero(np.diff(batch)) + 1), len(self)] if len(self) else []
        for which in map(slice, cuts, cuts[1:]):
            yield which, expand_ranges(flat[which], self.length[which])

    def paint(self, box: Box, dtype: np.typing.DTypeLike) -> np.ndarray:
        """The array that fills `box`, which holds all the runs."""
        painted = np.zeros(box.size, dtype)
        for which, indices in self.voxels(box):
            painted[indices] = np.repeat(self.value[which].astype(dtype), self.length[which])
        return painted.reshape(box.shape)


def expand_ranges(start: np.ndarray, length: np.ndarray) -> np.ndarray:
    """Concatenate the ranges [start, start + length).

    >>> expand_ranges(np.array([3, 10]), np.array([2, 3]))
    array([ 3,  4, 10, 11, 12])
    """
    ends = np.cumsum(length)
    expanded = np.repeat(start - ends + length, length)
    expanded += np.arange(len(expanded))
    return expanded


def covered(raster: Raster, ranges: Sequence[tuple[np.ndarray, np.ndarray]], times: int) -> Runs:
    """The keys that lie in at least `times` of the sets of (start, stop) ranges."""
    events = np.concatenate([part for start, stop in ranges for part in (2 * start, 2 * stop + 1)])
    events.sort()
    inside = np.cumsum(1 - 2 * (events & 1)) >= times
    edges = events[np.diff(inside, prepend=False)] >> 1
    start, stop = edges[0::2], edges[1::2]
    return Runs(raster, start, stop, np.ones_like(start))[start < stop]


def open_planes(runs: Runs) -> Runs:
    """Open each plane with the 3×3 cross. Outside the volume counts as foreground when eroding.

    Given the runs of a box, the result holds from 2 px inside it. Clip it.
    """
    raster = runs.raster
    row, (height, width) = raster.strides[2], raster.shape[2:]

    def widened(of: Runs, step: int) -> tuple[np.ndarray, np.ndarray]:
        x = of.position[3]
        start, stop = of.start - step * (x > 0), of.stop + step * (x + of.length < width)
        return start[start < stop], stop[start < stop]

    def rows_beside(of: Runs) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(of.start + step, of.stop + step) for step in (row, -row)]

    at_border = [runs[runs.position[2] == y] for y in (0, height - 1)]
    outside = [(edge.start, edge.stop) for edge in at_border]
    eroded = covered(raster, [widened(runs, -1), *rows_beside(runs), *outside], 3)
    return covered(raster, [widened(eroded, 1), *rows_beside(eroded)], 1)


def touching(runs: Runs, connectivity: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of the pairs of runs that touch and have one value, as (later, earlier) indices."""
    several_values = len(runs) and runs.value.min() != runs.value.max()
    for later, earlier in _neighbours(runs, connectivity):
        same = runs.value[later] == runs.value[earlier] if several_values else slice(None)
        yield later[same], earlier[same]


def _neighbours(runs: Runs, connectivity: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    abutting = np.flatnonzero(runs.stop[:-1] == runs.start[1:])
    yield abutting + 1, abutting
    for z_step, y_step, reach in NEIGHBOUR_ROWS[connectivity]:
        shift = int(runs.raster.keys((0, z_step, y_step, 0)))
        first = _count_below(runs.stop, runs.start + (shift - reach + 1))
        count = _count_below(runs.start, runs.stop + (shift + reach)) - first
        yield np.repeat(np.arange(len(runs)), count), expand_ranges(first, count)


def _count_below(keys: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """`np.searchsorted` for sorted limits. A stable sort merges the two in linear time."""
    order = np.argsort(np.concatenate([limits, keys]), kind="stable")
    return np.flatnonzero(order < len(limits)) - np.arange(len(limits))


def first_of_component(count: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each of `count` nodes, the lowest node that the edges (one, other) connect it to."""
    if not len(one):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph  # slow to import, and many commands never get here

    graph = coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
    components, component = csgraph.connected_components(graph, directed=False)
    first = np.full(components, count)
    np.minimum.at(first, component, np.arange(count))
    return first[component]


def name_objects(runs: Runs, connectivity: int) -> np.ndarray:
    """For each run, the key of its object's first voxel."""
    root = np.arange(len(runs))
    left_over = []
    for later, earlier in touching(runs, connectivity):
        # Hanging each root on one earlier neighbour settles nearly all pairs, and is far quicker
        # than a graph of them.
        one, other = _apart(root, later, earlier)
        root[np.maximum(one, other)] = np.minimum(one, other)
        while len(one) and not np.array_equal(higher := root[root], root):
            root = higher
        left_over.append(_apart(root, one, other))
    one, other = (root[np.concatenate(ends)] for ends in zip(*left_over, strict=True))
    return runs.start[first_of_component(len(runs), one, other)[root]]


def _apart(root: np.ndarray, one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    one, other = root[one], root[other]
    apart = np.flatnonzero(one != other)
    return one[apart], other[apart]
