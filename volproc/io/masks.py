"""Objects that were marked in an image: label images, and masks of either polarity."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from volproc.errors import VolprocError
from volproc.grid import spread_indices
from volproc.io.image import Channel, Image
from volproc.io.planes import count_planes, read_planes

SPECK = -1
"""The label of stray pixels in a mask, which are neither object nor background."""
MAX_SPECK_PX = 9
MAX_SPECK_SHARE = 0.05  # of the plane's typical object
MAX_INVERTED_COVER = 0.3
_MIN_CONTINUED_SHARE = 0.3


@dataclass(frozen=True)
class Marks:
    """An image in which objects are marked, and how to read it."""

    image: Image
    planes: list[int]
    """The planes that have objects."""
    background: float = 0
    binary: bool = False
    """All objects have one value, so what tells them apart is that they do not touch."""

    def labels(self, planes: Iterable[int], *, find_specks: bool = True) -> Iterator[np.ndarray]:
        """Read planes in ascending order. A mask's objects are numbered from 1 in each."""
        planes, marked = list(planes), set(self.planes)
        values = _read_values(self.image, [plane for plane in planes if plane in marked])
        for plane in planes:
            if plane not in marked:
                yield np.zeros(self.image.info.shape[2:], np.int32)
            elif self.binary:
                yield _label_mask(next(values) != self.background, find_specks)
            else:
                yield next(values)

    def continues_in_z(self) -> bool:
        """Say whether objects go on from plane to plane, as they do in a fully marked volume."""
        depth = self.image.info.shape[1]
        shared = covered = 0
        for index in spread_indices(len(self.planes), 16):
            plane = self.planes[index]
            if (plane + 1) % depth:
                here, after = self.labels([plane, plane + 1], find_specks=False)
                same = after > 0 if self.binary else after == here
                shared += int(np.count_nonzero(same & (here > 0)))
                covered += int(np.count_nonzero(here))
        return shared > _MIN_CONTINUED_SHARE * covered


def read_marks(image: Image, *, may_be_inverted: bool = True) -> Marks:
    """Work out how an image marks its objects, in one pass over its planes.

    With two values it is a mask, and the commoner is background. With more it is a label image,
    whose background is 0. A plane of one value has no objects.
    """
    if image.info.channels > 1 and not image.info.rgb:
        raise VolprocError(
            f"{image.name} has {image.info.channels} channels, and a mask has one. "
            "Save the channel that marks the objects as a file of its own."
        )
    seen: set[float] = set()
    varied, nonzero = [], []
    many = False
    low_px = zero_px = total_px = 0
    for plane, values in enumerate(_read_values(image, range(count_planes(image.info.shape)))):
        low, high = values.min().item(), values.max().item()
        if high:
            nonzero.append(plane)
        if low == high:
            continue
        varied.append(plane)
        seen |= {low, high}
        lows = int(np.count_nonzero(values == low))
        many = many or len(seen) > 2 or lows + int(np.count_nonzero(values == high)) < values.size
        low_px, zero_px = low_px + lows, zero_px + (0 if low else lows)
        total_px += values.size
        if many and (low < 0 or (values.dtype.kind == "f" and (values % 1).any())):
            raise VolprocError(
                f"{image.name} is no mask or label image: it holds negative or fractional values. "
                "Threshold it first, with `volproc label --threshold`."
            )
    if many:
        if may_be_inverted and zero_px < 0.02 * total_px:
            raise VolprocError(
                f"{image.name} is no mask or label image: it has many values, and hardly any 0 "
                "for background. Give a mask of two values, or objects numbered on 0."
            )
        return Marks(image, nonzero)
    if not may_be_inverted:
        return Marks(image, nonzero, binary=True)
    if 2 * low_px >= total_px:
        return Marks(image, varied, min(seen, default=0), binary=True)
    if low_px > MAX_INVERTED_COVER * total_px:
        raise VolprocError(
            f"Cannot tell objects from background in {image.name}: {min(seen):g} covers "
            f"{low_px / total_px:.0%} of it, and {max(seen):g} the rest. Give the objects as "
            "ImageJ outlines, or as a label image that numbers them on a background of 0."
        )
    return Marks(image, varied, max(seen), binary=True)


def _read_values(image: Image, planes: Iterable[int]) -> Iterator[np.ndarray]:
    if not image.info.rgb:
        for values in read_planes(Channel(image), planes):
            yield np.nan_to_num(values) if values.dtype.kind == "f" else values
        return
    planes = list(planes)
    for red, green, blue in zip(
        *(read_planes(Channel(image, c), planes) for c in range(3)), strict=True
    ):
        yield red.astype(np.int64) << 32 | green.astype(np.int64) << 16 | blue.astype(np.int64)


def _label_mask(mask: np.ndarray, find_specks: bool) -> np.ndarray:
    _, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=8, ltype=cv2.CV_32S)
    ids = labels[mask]
    if find_specks and len(ids):
        areas = np.bincount(ids)[ids]  # one a pixel, so that many specks do not sway the median
        stray = (areas <= MAX_SPECK_PX) & (areas < MAX_SPECK_SHARE * np.median(areas))
        labels[mask] = np.where(stray, SPECK, ids)
    return labels
