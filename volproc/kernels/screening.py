"""Decides which parts of a tile are worth the full network."""

import cv2
import numpy as np

from volproc.grid import Shape

_NOISE_SIGMAS = 5.5
_MEAN_ABS_TO_SIGMA = 1.2533
_BINNABLE = (np.uint8, np.uint16, np.int16, np.float32)


def bin_plane(plane: np.ndarray, factor: int) -> np.ndarray:
    """Average squares of `factor` pixels, in the plane's own type if OpenCV has it."""
    rows, columns = (side // factor for side in plane.shape)
    plane = plane[: rows * factor, : columns * factor]
    if plane.dtype not in _BINNABLE:
        plane = plane.astype(np.float32)
    return cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_AREA)


def is_only_noise(plane: np.ndarray, binned: np.ndarray) -> bool:
    """Whether nothing, small or large, stands further above the mean than noise would.

    `binned` is the plane averaged 2×2, in float32 and in the plane's units. The noise comes from
    a checkerboard of single pixels, which fibres and blebs hardly change.
    """
    pairs = plane[0:-1:32].astype(np.float32) - plane[1::32]
    checker = np.abs(pairs[:, 0:-1:2] - pairs[:, 1::2])
    sigma = float(checker.mean()) * _MEAN_ABS_TO_SIGMA / 2
    for bin_px in (4, 8, 16):
        binned = bin_plane(binned, 2)
        if not binned.max() - cv2.mean(binned)[0] <= _NOISE_SIGMAS * sigma / bin_px:
            return False
    return True


def cover_cells(wanted: np.ndarray, side: int, limit: int) -> list[Shape] | None:
    """The corners of squares of `side` cells that cover the wanted cells. None if over `limit`.

    >>> wanted = np.zeros((8, 8), bool)
    >>> wanted[3:5, 2:4] = wanted[7, 7] = True
    >>> cover_cells(wanted, 4, limit=9)
    [(2, 1), (4, 4)]
    """
    if np.count_nonzero(wanted) > limit * side**2:
        return None
    left = list(zip(*(axis.tolist() for axis in np.nonzero(wanted)), strict=True))
    corners: list[Shape] = []
    while left:
        if len(corners) == limit:
            return None
        top, seed = left[0]
        band = [(y, x) for y, x in left if y < top + side]
        first = min(x for _, x in band if x > seed - side)
        group = [(y, x) for y, x in band if first <= x < first + side]
        bottom, last = map(max, zip(*group, strict=True))
        y0, x0 = (
            min(max((low + high + 1 - side) // 2, 0), size - side)
            for low, high, size in zip((top, first), (bottom, last), wanted.shape, strict=True)
        )
        corners.append((y0, x0))
        left = [(y, x) for y, x in left if not (y0 <= y < y0 + side and x0 <= x < x0 + side)]
    return corners


def cells_reached(masks: np.ndarray, cell_px: int) -> np.ndarray:
    """For square masks, the cells of the ring round each that its foreground may run on into."""
    count, side = len(masks), masks.shape[1] // cell_px
    ring = np.zeros((count, side + 2, side + 2), bool)
    for edge in (0, -1):
        ring[:, edge, 1:-1] = masks[:, edge].reshape(count, side, cell_px).any(axis=2)
        ring[:, 1:-1, edge] = masks[:, :, edge].reshape(count, side, cell_px).any(axis=2)
        ring[:, edge, 0], ring[:, edge, -1] = masks[:, edge, 0], masks[:, edge, -1]
    return ring
