"""Turns pixels and labels into the pictures of a report."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from volproc.kernels.outlines import renumber, trace_rings
from volproc.reporting.page import Picture, data_url, number

MAX_SIDE_PX = 1600
_GAMMA = 0.8
_LOSSLESS_PX = 128**2


@dataclass(frozen=True)
class Contrast:
    low: float
    high: float

    @classmethod
    def of(cls, planes: Iterable[np.ndarray]) -> Contrast:
        values = np.concatenate([np.zeros(0), *(plane.ravel() for plane in planes)])
        values = values[np.isfinite(values)]
        if not len(values):
            return cls(0, 1)
        low, high = np.percentile(values, [0.5, 99.9])
        return cls(low, high if high > low else max(values.max(), low + 1))

    def __call__(self, plane: np.ndarray) -> np.ndarray:
        scaled = (plane.astype(np.float32) - self.low) / (self.high - self.low)
        return (255 * np.nan_to_num(scaled).clip(0, 1) ** _GAMMA).round().astype(np.uint8)


def scale_bar(width_px: float, pixel_um: float | None) -> tuple[float, str]:
    """A round length of up to 30% of the width: its share of the width, and its text.

    >>> scale_bar(1000, 8.0), scale_bar(100, None)
    ((0.25, '2 mm'), (0.2, '20 px'))
    """
    width = width_px * (pixel_um or 1)
    decade = 10 ** math.floor(math.log10(0.3 * width))
    length = max(step * decade for step in (1, 2, 5) if step * decade <= 0.3001 * width)
    if pixel_um and length >= 1000:
        return length / width, f"{length / 1000:g} mm"
    return length / width, f"{number(length)} {'µm' if pixel_um else 'px'}"


def picture(
    shown: np.ndarray,
    caption: str,
    pixel_um: Sequence[float | None],
    marks: Sequence[tuple[str, str]] = (),
    tags: Sequence[tuple[float, float, str]] = (),
    voxels_per_px: Sequence[float] = (1, 1),
    max_side_px: int = MAX_SIDE_PX,
) -> Picture:
    """Show 8-bit grey or RGB pixels. `pixel_um` is the (down, across) size of a full voxel."""
    height, width = shown.shape[:2]
    down_um, across_um = pixel_um
    aspect = width * voxels_per_px[1] / (height * voxels_per_px[0])
    aspect *= across_um / down_um if across_um and down_um else 1
    if max(height, width) > max_side_px:
        size = [max(n * max_side_px // max(height, width), 1) for n in (width, height)]
        shown = cv2.resize(shown, size, interpolation=cv2.INTER_AREA)
    kind = "png" if height * width <= _LOSSLESS_PX else "jpeg"
    options = [cv2.IMWRITE_JPEG_QUALITY, 85] if kind == "jpeg" else []
    encoded = cv2.imencode(f".{kind}", shown[..., ::-1] if shown.ndim == 3 else shown, options)[1]
    return Picture(
        data_url(f"image/{kind}", encoded.tobytes()),
        (width, height),
        caption,
        [mark for mark in marks if mark[1]],
        tags,
        scale_bar(width * voxels_per_px[1], across_um),
        aspect,
    )


def path_through(points_xy: np.ndarray, *, closed: bool = False) -> str:
    return "M" + " ".join(f"{value:g}" for value in np.round(points_xy, 1).ravel()) + "z" * closed


def outlines(labels: np.ndarray, stretch_xy: Sequence[float] | np.ndarray = (1, 1)) -> str:
    """The SVG path round each object of a plane."""
    ranks = renumber(labels)
    return "".join(
        path_through((ring + np.array([columns.start, rows.start])) * stretch_xy, closed=True)
        for rank, (rows, columns) in enumerate(ndimage.find_objects(ranks), start=1)
        for ring in trace_rings(ranks[rows, columns] == rank)
    )


def rectangle(left: float, top: float, right: float, bottom: float) -> str:
    return f"M{left:g} {top:g}H{right:g}V{bottom:g}H{left:g}z"
