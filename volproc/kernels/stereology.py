"""The unbiased counting frame, the optical fractionator and its coefficient of error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Frame:
    """A counting frame: the pixels with top <= y < bottom and left <= x < right."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def centred(cls, height: int, width: int, side_px: int | None = None) -> "Frame":
        """A square in the middle of an image, by default of a quarter of its area.

        >>> Frame.centred(256, 256)
        Frame(top=64, left=64, bottom=192, right=192)
        """
        quarter_px = round(math.sqrt(height * width) / 2)
        side_px = side_px or max(min(quarter_px, min(height, width) * 3 // 4), 1)  # fits a strip
        top, left = (height - side_px) // 2, (width - side_px) // 2
        return cls(top, left, top + side_px, left + side_px)

    @property
    def area_px(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    def counts(self, points_xy: np.ndarray) -> bool:
        """Say whether the frame counts a shape, given all its pixels or those of its border.

        A shape counts if it reaches into the frame and does not cross the exclusion line: the
        left and bottom edges, extended up from the top left corner and down from the bottom
        right one. So its leftmost pixel must be in the frame's columns, and the lowest of its
        pixels in those columns must be in the frame's rows.

        >>> frame = Frame(0, 0, 10, 10)
        >>> frame.counts(np.array([[9, 5], [10, 5]])), frame.counts(np.array([[-1, 5], [0, 5]]))
        (True, False)
        """
        x, y = points_xy[:, 0], points_xy[:, 1]
        if not self.left <= x.min() < self.right:
            return False
        return bool(self.top <= y[x < self.right].max() < self.bottom)


@dataclass(frozen=True)
class Disector:
    """One stack's count, and the part of the tissue that it sampled."""

    count: int
    section_interval: int
    grid_area_um2: float
    frame_area_um2: float
    height_um: float
    """The counted planes times the step between them."""
    thickness_um: float | None
    """Of the mounted section here, if it was measured here."""

    def neurons(self, usual_thickness_um: float) -> float:
        """The count over the fractions sampled: Q / (ssf · asf · tsf).

        >>> Disector(2, 6, 400, 40, height_um=5, thickness_um=None).neurons(usual_thickness_um=20)
        480.0
        """
        area_fraction = self.frame_area_um2 / self.grid_area_um2
        thickness_fraction = self.height_um / (self.thickness_um or usual_thickness_um)
        return self.count * self.section_interval / (area_fraction * thickness_fraction)


def number_weighted_thickness_um(disectors: Sequence[Disector]) -> float:
    """The mean of the measured thicknesses, each weighted by the neurons counted there."""
    measured = [(d.thickness_um, d.count) for d in disectors if d.thickness_um]
    thicknesses, counts = np.array(measured).T
    return float(np.average(thicknesses, weights=counts if counts.any() else None))


def fractionator(sections: Sequence[Sequence[Disector | None]]) -> list[float]:
    """Each section's part of an animal's total. None stands for a stack that was excluded.

    An excluded stack was sampled and not counted, so it takes the mean of its section's other
    stacks, or of the animal's if there are none. That shrinks the area fraction to what was used.
    """
    used = [[d for d in section if d is not None] for section in sections]
    thickness_um = number_weighted_thickness_um([d for section in used for d in section])
    parts = [[d.neurons(thickness_um) for d in section] for section in used]
    every = [part for section in parts for part in section]
    return [
        float(np.mean(part or every)) * len(section)
        for part, section in zip(parts, sections, strict=True)
    ]


def gundersen_ce(counts: ArrayLike, smoothness: int = 1) -> float:
    """Gundersen's coefficient of error, from the counts of an animal's sections, in order.

    `smoothness` is the class m, 0 or 1. The result is NaN with fewer than three sections, which
    the formula needs, or with nothing counted.

    >>> [round(gundersen_ce([12, 48, 20, 55, 15], m), 4) for m in (1, 0)]
    [0.0894, 0.1824]
    """
    q = np.asarray(counts, float)
    total = q.sum()
    if len(q) < 3 or total == 0:
        return math.nan
    a, b, c = q @ q, q[:-1] @ q[1:], q[:-2] @ q[2:]
    between_sections = (3 * (a - total) - 4 * b + c) / (240 if smoothness else 12)
    return math.sqrt(total + between_sections) / float(total)
