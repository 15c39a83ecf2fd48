"""The unbiased counting frame, the optical fractionator and its coefficient of error."""

import math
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
        side_px = side_px or max(round(math.sqrt(height * width) / 2), 1)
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


def counted_planes(planes: int, guard_planes: int) -> range:
    """The planes that are left when `guard_planes` are set aside at each end."""
    return range(guard_planes, planes - guard_planes)


def neurons_per_count(
    *,
    section_interval: float,
    grid_area_um2: float,
    frame_area_um2: float,
    thickness_um: float,
    height_um: float,
) -> float:
    """How many neurons one counted neuron stands for: 1 / (ssf · asf · tsf).

    >>> neurons_per_count(
    ...     section_interval=6, grid_area_um2=400, frame_area_um2=40, thickness_um=20, height_um=5
    ... )
    240.0
    """
    return section_interval * (grid_area_um2 / frame_area_um2) * (thickness_um / height_um)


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
