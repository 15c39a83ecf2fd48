"""The parts of a volume to work on: what `--region` and `--mask` give."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.io.fingerprint import digest
from volproc.io.image import Image
from volproc.io.region_layers import BoxLayer, ImageLayer, Layer, Positions, positions_in
from volproc.io.sources import is_place, open_image

OUTSIDE = "outside:"
_SPAN = r"\s*-?\d{0,18}\s*:\s*-?\d{0,18}\s*"
_BOX = re.compile(rf"{_SPAN}(,{_SPAN})*")


@dataclass(frozen=True)
class Regions:
    """The parts of a volume to work on, numbered from 1, on the volume's own grid."""

    shape: Shape
    limits: list[tuple[Layer, bool]]
    """Each layer, and whether it is its outside that counts."""
    numbering: Layer | None
    """The layer whose labels number the regions. Without one, there is one region."""

    def fingerprint(self) -> str:
        layers = [(layer.fingerprint, outside) for layer, outside in self.limits]
        return digest(layers, self.numbering is None)

    def name(self, label: int) -> str:
        """What an ImageJ outline is called."""
        return self.numbering.names[label - 1] if self.numbering and self.numbering.names else ""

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
        positions = positions_in(box)
        sources = [layer.source_indices(positions) for layer, _ in self.limits]
        firsts = [
            at[np.append(True, np.diff([source[axis] for source in sources]).any(axis=0))]
            for axis, at in enumerate(positions)
        ]
        lengths = [np.diff(at, append=stop) for at, stop in zip(firsts, box.stop, strict=True)]
        return self.sample(firsts), lengths


def open_regions(image: Image, region: Any = None, mask: Any = None) -> Regions | None:
    """Work where `region` and `mask` overlap. The labels of `mask` number the regions.

    Each is a box (a text or slices), a file of ImageJ outlines, or any label image. A text that
    starts with "outside:" stands for everything but what follows. With neither, it gives None.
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
    return Regions(whole.shape, limits, numbering) if limits else None


def read_box(given: Any, shape: Shape) -> Box | None:
    """The box that a text such as "0:50,100:900,:" or some slices give. None for anything else.

    >>> read_box("2:,:-1", (1, 3, 10, 10))
    Box(start=(0, 0, 2, 0), stop=(1, 3, 10, 9))
    """
    if isinstance(given, str) and _BOX.fullmatch(given):
        ends = [[end.strip() for end in span.split(":")] for span in given.split(",")]
        given = [slice(*(int(end) if end.strip("-") else None for end in span)) for span in ends]
    if not (isinstance(given, tuple | list) and all(isinstance(span, slice) for span in given)):
        return None
    if not 2 <= len(given) <= 4 or any(span.step not in (None, 1) for span in given):
        raise VolprocError("A box is Z0:Z1,Y0:Y1,X0:X1 in voxels, such as 0:50,100:900,:")
    spans = [*[slice(None)] * (4 - len(given)), *given]
    if shape[1] == 1 and len(given) == 3:  # as in --block, the first counts a time-lapse's frames
        spans[:2] = spans[1::-1]
    return Box.spanning([range(size)[span] for span, size in zip(spans, shape, strict=True)])


def _open_layer(given: Any, image: Image) -> Layer:
    if box := read_box(given, image.info.shape):
        return BoxLayer(box)
    if is_place(given) and str(given).lower().endswith((".roi", ".zip")):
        from volproc.io.region_outlines import OutlineLayer  # its imports are slow

        return OutlineLayer(Path(str(given)).expanduser(), image)
    if isinstance(given, str) and re.fullmatch(r"[\d\s.:-]*,[\d\s.,:-]*", given):
        raise VolprocError(f"{given} is no box. Write Z0:Z1,Y0:Y1,X0:X1 in whole voxels.")
    labels = open_image(given)
    if image.info.shape[1] == 1 < labels.info.shape[1] == image.info.shape[0]:
        labels = open_image(given, axes="TYX")
    return ImageLayer(labels, image)
