"""Boxes and label images of any resolution, as labels on a volume's own grid."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import BlockGrid, Box, fit_block, nearest_indices, round_up
from volproc.io.fingerprint import checksum, digest
from volproc.io.image import Image

Positions = Sequence[np.ndarray]
"""Ascending voxel indices on each of (t, z, y, x), which stand for all their combinations."""

_CELL = (1, 1, 16, 16)
_READ_VOXELS = 2**23
_EXTENT_TOLERANCE = 0.1


class Layer(ABC):
    """Labels on the volume's grid."""

    fingerprint: str
    names: Sequence[str] = ()
    """Of the labels from 1, if they have any."""

    @abstractmethod
    def source_indices(self, positions: Positions) -> Positions:
        """Where positions lie in the layer. Those with equal indices have equal labels."""

    @abstractmethod
    def sample(self, positions: Positions) -> np.ndarray: ...

    @abstractmethod
    def touches(self, box: Box, *, outside: bool) -> bool:
        """Whether the box may hold a labelled voxel or, with `outside`, one with no label."""


def positions_in(box: Box) -> Positions:
    return list(map(np.arange, box.start, box.stop))


def bounds_of(positions: Positions) -> Box:
    return Box(tuple(int(p[0]) for p in positions), tuple(int(p[-1]) + 1 for p in positions))


class BoxLayer(Layer):
    def __init__(self, box: Box) -> None:
        self._box, self.fingerprint = box, digest(box)

    def source_indices(self, positions: Positions) -> Positions:
        ends = zip(positions, self._box.start, self._box.stop, strict=True)
        return [(start <= at) & (at < stop) for at, start, stop in ends]

    def sample(self, positions: Positions) -> np.ndarray:
        t, z, y, x = self.source_indices(positions)
        return (t[:, None, None, None] & z[:, None, None] & y[:, None] & x).view(np.uint8)

    def touches(self, box: Box, *, outside: bool) -> bool:
        return (box & self._box).size != (box.size if outside else 0)


class ImageLayer(Layer):
    """A label image, stretched over the volume. It is read through once, to check and index it."""

    def __init__(self, labels: Image, image: Image) -> None:
        _check_fit(labels, image)
        self._labels, self._shape = labels, image.info.shape
        shape = labels.info.shape
        # For each cell, whether any voxel has a label, and whether any has none.
        self._cells = np.zeros((2, *Box.of(shape).coarsen(_CELL).shape), bool)
        unit = tuple(map(round_up, map(min, labels.grain, (1, 16, 2048, 2048)), _CELL))
        sums = []
        for box in BlockGrid(shape, fit_block(shape, unit, _READ_VOXELS, (3, 2, 1))):
            values = self._read(box)
            sums.append(checksum(values.tobytes()))
            for cells, found in zip(self._cells, (values > 0, values == 0), strict=True):
                for axis in (2, 3):
                    starts = np.arange(0, found.shape[axis], _CELL[axis])
                    found = np.logical_or.reduceat(found, starts, axis)
                cells[box.coarsen(_CELL).slices] = found
        self.fingerprint = digest(shape, sums)

    def _read(self, box: Box) -> np.ndarray:
        values = self._labels.read(box, 0)
        if values.dtype.kind in "bu":
            return values.view(np.uint8) if values.dtype.kind == "b" else values
        values = np.nan_to_num(values, posinf=-1)
        if values.min() < 0 or (values.dtype.kind == "f" and (values % 1).any()):
            raise VolprocError(
                f"{self._labels.name} is no mask: it holds negative or fractional values. "
                "Number its regions from 1, on a background of 0."
            )
        return values.astype(np.int64)

    def source_indices(self, positions: Positions) -> Positions:
        return list(map(nearest_indices, positions, self._shape, self._labels.info.shape))

    def sample(self, positions: Positions) -> np.ndarray:
        indices = self.source_indices(positions)
        values = self._read(bounds_of(indices))
        for axis, picks in enumerate(indices):
            if (np.diff(picks) != 1).any():
                values = values.take(picks - picks[0], axis)
        return values

    def touches(self, box: Box, *, outside: bool) -> bool:
        corners = [np.array([a, b - 1]) for a, b in zip(box.start, box.stop, strict=True)]
        cells = bounds_of(self.source_indices(corners)).coarsen(_CELL)
        return bool(self._cells[int(outside)][cells.slices].any())


def _check_fit(labels: Image, image: Image) -> None:
    own, info = labels.info, image.info
    if own.channels > 1:
        raise VolprocError(
            f"{labels.name} has {own.channels} channels, and a mask has one. "
            "Save it as a grey image, with 0 outside the regions."
        )
    if own.shape == info.shape:
        return
    axes = zip(
        "zyx", own.shape[1:], own.voxel_size_um, info.shape[1:], info.voxel_size_um, strict=True
    )
    for axis, own_count, own_um, count, size_um in axes:
        if own_um and size_um and own_count > 1:
            own_extent_um, extent_um = own_count * own_um, count * size_um
            if abs(own_extent_um - extent_um) > _EXTENT_TOLERANCE * extent_um + own_um:
                raise VolprocError(
                    f"{labels.name} spans {own_extent_um:g} µm in {axis}, and {image.name} spans "
                    f"{extent_um:g} µm. A mask must cover the whole image: check both voxel sizes."
                )
