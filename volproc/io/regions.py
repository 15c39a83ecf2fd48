"""The parts of a volume to work on: a box, ImageJ outlines, or a label image of any resolution."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import BlockGrid, Box, Shape, fit_block, round_up
from volproc.io.fingerprint import checksum, digest
from volproc.io.image import Image
from volproc.io.rois import ROI_SUFFIXES, read_areas
from volproc.io.sources import is_place, open_image
from volproc.kernels.outlines import fill_rings, ring_bounds

OUTSIDE = "outside:"
Positions = Sequence[np.ndarray]
"""Ascending voxel indices on each of (t, z, y, x), which stand for all their combinations."""

_SPAN = r"\s*-?\d{0,18}\s*:\s*-?\d{0,18}\s*"
_BOX = re.compile(rf"{_SPAN}(,{_SPAN})*")
_CELL = (1, 1, 16, 16)
_READ_VOXELS = 2**23
_EXTENT_TOLERANCE = 0.1


class _Layer(ABC):
    """Labels on the volume's grid."""

    fingerprint: str

    @abstractmethod
    def source_indices(self, positions: Positions) -> Positions:
        """Where positions lie in the layer. Those with equal indices have equal labels."""

    @abstractmethod
    def sample(self, positions: Positions) -> np.ndarray: ...

    @abstractmethod
    def touches(self, box: Box, *, outside: bool) -> bool:
        """Whether the box may hold a labelled voxel or, with `outside`, one with no label."""


def _positions(box: Box) -> Positions:
    return list(map(np.arange, box.start, box.stop))


def _bounds(positions: Positions) -> Box:
    return Box(tuple(int(p[0]) for p in positions), tuple(int(p[-1]) + 1 for p in positions))


class _BoxLayer(_Layer):
    def __init__(self, spans: Sequence[slice], shape: Shape) -> None:
        if len(spans) not in (2, 3) or any(span.step not in (None, 1) for span in spans):
            raise VolprocError("A box is Z0:Z1,Y0:Y1,X0:X1 in voxels, such as 0:50,100:900,:")
        spans = [*[slice(None)] * (4 - len(spans)), *spans]
        if shape[1] == 1:  # as in --block, the first counts the frames of a 2D time-lapse
            spans[:2] = spans[1::-1]
        ranges = [range(size)[span] for span, size in zip(spans, shape, strict=True)]
        self._box = Box(tuple(r.start for r in ranges), tuple(r.stop for r in ranges))
        self.fingerprint = digest(self._box)

    def source_indices(self, positions: Positions) -> Positions:
        ends = zip(positions, self._box.start, self._box.stop, strict=True)
        return [(start <= at) & (at < stop) for at, start, stop in ends]

    def sample(self, positions: Positions) -> np.ndarray:
        t, z, y, x = self.source_indices(positions)
        return (t[:, None, None, None] & z[:, None, None] & y[:, None] & x).view(np.uint8)

    def touches(self, box: Box, *, outside: bool) -> bool:
        return (box & self._box).size != (box.size if outside else 0)


class _OutlineLayer(_Layer):
    """Each plane has the outlines of the nearest plane that has any, and those of no plane."""

    def __init__(self, path: Path, image: Image) -> None:
        self._depth = image.info.shape[1]
        areas = read_areas(path, self._depth, 1 if image.info.rgb else image.info.channels)
        if not areas:
            raise VolprocError(
                f"{path} has no outline that encloses an area. Draw one in ImageJ with the "
                "polygon, freehand, oval or rectangle selection."
            )
        self.names = [name for name, _, _ in areas]
        self._areas = [(plane, rings, ring_bounds(rings)) for _, plane, rings in areas]
        self._planes = np.unique([plane for _, plane, _ in areas if plane is not None] or [0])
        self._covers: dict[tuple[int, Box], tuple[bool, bool]] = {}
        self.fingerprint = digest(areas)

    def _nearest(self, planes: np.ndarray) -> np.ndarray:
        return self._planes[np.searchsorted((self._planes[1:] + self._planes[:-1]) / 2, planes)]

    def source_indices(self, positions: Positions) -> Positions:
        t, z, y, x = positions
        if self._depth == 1:
            return [self._nearest(t), z, y, x]
        return [np.zeros_like(t), self._nearest(z), y, x]

    def _planes_at(self, positions: Positions) -> np.ndarray:
        t, z, _, _ = self.source_indices(positions)
        return t[:, None] + z

    def _draw(self, plane: int, box: Box) -> np.ndarray:
        labels = np.zeros(box.shape, np.min_scalar_type(len(self._areas)))
        for label, (own_plane, rings, bounds) in enumerate(self._areas, start=1):
            if own_plane in (None, plane) and (part := bounds & box).size:
                labels[part.slices_in(box)][fill_rings(rings, part)] = label
        return labels

    def sample(self, positions: Positions) -> np.ndarray:
        box, planes = _bounds(positions[2:]), self._planes_at(positions)
        picks = np.ix_(*(p - p[0] for p in positions[2:]))
        distinct = np.unique(planes)
        drawn = np.stack([self._draw(plane, box)[picks] for plane in distinct])
        return drawn[np.searchsorted(distinct, planes)]

    def touches(self, box: Box, *, outside: bool) -> bool:
        area = Box(box.start[2:], box.stop[2:])
        for plane in np.unique(self._planes_at(_positions(box))).tolist():
            if (plane, area) not in self._covers:
                labels = self._draw(plane, area)
                self._covers[plane, area] = bool(labels.any()), not labels.all()
            if self._covers[plane, area][outside]:
                return True
        return False


class _ImageLayer(_Layer):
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
        sizes = zip(positions, self._labels.info.shape, self._shape, strict=True)
        return [(2 * at + 1) * own // (2 * size) for at, own, size in sizes]

    def sample(self, positions: Positions) -> np.ndarray:
        indices = self.source_indices(positions)
        values = self._read(_bounds(indices))
        for axis, picks in enumerate(indices):
            if (np.diff(picks) != 1).any():
                values = values.take(picks - picks[0], axis)
        return values

    def touches(self, box: Box, *, outside: bool) -> bool:
        corners = [np.array([a, b - 1]) for a, b in zip(box.start, box.stop, strict=True)]
        cells = _bounds(self.source_indices(corners)).coarsen(_CELL)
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


@dataclass(frozen=True)
class Regions:
    """The parts of a volume to work on, numbered from 1, on the volume's own grid."""

    shape: Shape
    limits: list[tuple[_Layer, bool]]
    """Each layer, and whether it is its outside that counts."""
    numbering: _Layer | None
    """The layer whose labels number the regions. Without one, there is one region."""

    def fingerprint(self) -> str:
        layers = [(layer.fingerprint, outside) for layer, outside in self.limits]
        return digest(layers, self.numbering is None)

    def name(self, label: int) -> str:
        """What an ImageJ outline is called."""
        return self.numbering.names[label - 1] if isinstance(self.numbering, _OutlineLayer) else ""

    def touches(self, box: Box) -> bool:
        """False only if the box lies wholly outside. Much quicker than `read`."""
        return bool(box.size) and all(one.touches(box, outside=out) for one, out in self.limits)

    def sample(self, positions: Positions) -> np.ndarray:
        labels = np.ones(list(map(len, positions)), np.uint8)
        for layer, outside in self.limits:
            values = layer.sample(positions)
            labels = labels * (values if layer is self.numbering else (values > 0) != outside)
        return labels

    def read(self, box: Box) -> np.ndarray:
        """The region of each voxel of a (t, z, y, x) box, or 0."""
        labels, lengths = self._compact(box)
        for axis in (3, 2, 1, 0):
            labels = labels.repeat(lengths[axis], axis)
        return labels

    def voxels_by_label(self, box: Box) -> dict[int, int]:
        labels, lengths = self._compact(box)
        flat, voxels = labels.ravel(), math.prod(np.ix_(*lengths))
        starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
        found, which = np.unique(flat[starts], return_inverse=True)
        totals = np.bincount(which, np.add.reduceat(np.ravel(voxels), starts))
        return {int(label): int(total) for label, total in zip(found, totals, strict=True) if label}

    def inside(self, picks: Positions) -> np.ndarray:
        """Which voxels of a coarse (z, y, x) grid are in a region, at the first time point."""
        planes = np.array_split(picks[0], min(len(picks[0]), -(-math.prod(self.shape) // 2**26)))
        return np.concatenate(
            [self.sample([np.zeros(1, int), z, *picks[1:]])[0] > 0 for z in planes]
        )

    def _compact(self, box: Box) -> tuple[np.ndarray, list[np.ndarray]]:
        """The labels with no plane, row or column repeated, and how many each stands for."""
        positions = _positions(box)
        sources = [layer.source_indices(positions) for layer, _ in self.limits]
        firsts = [
            at[np.append(True, np.diff([source[axis] for source in sources]).any(axis=0))]
            for axis, at in enumerate(positions)
        ]
        lengths = [np.diff(at, append=stop) for at, stop in zip(firsts, box.stop, strict=True)]
        return self.sample(firsts), lengths


def open_regions(image: Image, region: Any = None, mask: Any = None) -> Regions:
    """Work where `region` and `mask` overlap. The labels of `mask` number the regions.

    Each is a box (a text or slices), a file of ImageJ outlines, or any label image. A text that
    starts with "outside:" stands for everything but what follows.
    """
    limits, numbering, whole = [], None, Box.of(image.info.shape)
    for given, numbers in ((region, False), (mask, True)):
        if given is not None:
            outside = isinstance(given, str) and given.startswith(OUTSIDE)
            layer = _open_layer(given.removeprefix(OUTSIDE) if outside else given, image)
            if not layer.touches(whole, outside=outside):
                raise VolprocError(
                    f"{given if is_place(given) else 'The region or mask'} leaves nothing of "
                    f"{image.name}, whose (z, y, x) shape is {whole.shape[1:]}. "
                    "Check that it was made for this image."
                )
            limits.append((layer, outside))
            numbering = layer if numbers and not outside else None
    return Regions(whole.shape, limits, numbering)


def _open_layer(given: Any, image: Image) -> _Layer:
    if isinstance(given, str) and _BOX.fullmatch(given):
        ends = [[end.strip() for end in span.split(":")] for span in given.split(",")]
        given = [slice(*(int(end) if end.strip("-") else None for end in span)) for span in ends]
    if isinstance(given, tuple | list) and all(isinstance(span, slice) for span in given):
        return _BoxLayer(given, image.info.shape)
    if is_place(given) and str(given).lower().endswith(ROI_SUFFIXES):
        return _OutlineLayer(Path(str(given)).expanduser(), image)
    labels = open_image(given)
    if image.info.shape[1] == 1 < labels.info.shape[1] == image.info.shape[0]:
        labels = open_image(given, axes="TYX")
    return _ImageLayer(labels, image)
