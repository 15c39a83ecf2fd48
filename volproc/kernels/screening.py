"""Decides which parts of a tile are worth the full network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

_TOLERATED_SHARE = 0.01
_MARGIN = 1.0
_LOWEST_CUTOFF = -6.0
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


def cover_cells(wanted: np.ndarray, sides: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Squares (y, x, side) that cover the wanted cells: for each cluster, the smallest that does.

    >>> wanted = np.zeros((8, 8), bool)
    >>> wanted[3:6, 2:4] = wanted[7, 7] = True
    >>> list(cover_cells(wanted, (2, 3)))
    [(3, 2, 3), (6, 6, 2)]
    """
    rows, columns = wanted.shape
    sides = [side for side in sides if side <= min(rows, columns)]
    clusters = cv2.connectedComponentsWithStats(wanted.view(np.uint8))[2][1:]
    for left, top, width, height, _ in clusters.tolist():
        side = next((side for side in sides if side >= max(width, height)), sides[-1])
        alone = side >= max(width, height)
        for y in _centred_starts(top, height, side, rows):
            for x in _centred_starts(left, width, side, columns):
                if alone or wanted[y : y + side, x : x + side].any():
                    yield y, x, side


def _centred_starts(first: int, length: int, side: int, size: int) -> list[int]:
    starts = range(first - (-length % side) // 2, first + length, side)
    return [min(max(start, 0), size - side) for start in starts]


def cells_reached(masks: np.ndarray, cell_px: int) -> np.ndarray:
    """For square masks, the cells of the ring round each that its foreground may run on into."""
    count, side = len(masks), masks.shape[1] // cell_px
    ring = np.zeros((count, side + 2, side + 2), bool)
    for edge in (0, -1):
        ring[:, edge, 1:-1] = masks[:, edge].reshape(count, side, cell_px).any(axis=2)
        ring[:, 1:-1, edge] = masks[:, :, edge].reshape(count, side, cell_px).any(axis=2)
        ring[:, edge, 0], ring[:, edge, -1] = masks[:, edge, 0], masks[:, edge, -1]
    return ring


@dataclass(frozen=True)
class Screen:
    """The shortcuts of one run. The default takes none."""

    scout_cutoff: float | None = None
    """The scout's logit below which a cell is skipped."""
    skip_noise: bool = False
    """Skip tiles that hold nothing but noise."""


@dataclass
class Audit:
    """The outlines, each a bleb in one plane, that the exact network finds in some tiles."""

    scout_logits: list[float] = field(default_factory=list)
    """The scout's highest logit on each outline."""
    in_noise: int = 0
    """How many lie in tiles that look like noise."""


def choose_screen(audits: Sequence[Audit], cutoff: float) -> Screen:
    """Keep the audited cut-off if it loses under 1% of outlines, else lower it or give it up."""
    logits = np.sort([logit for audit in audits for logit in audit.scout_logits])
    lowest_kept = logits[int(_TOLERATED_SHARE * len(logits))] if len(logits) else np.inf
    if lowest_kept <= cutoff:
        cutoff = round(float(lowest_kept) - _MARGIN, 2)
    if cutoff < _LOWEST_CUTOFF:
        return Screen()
    return Screen(cutoff, skip_noise=not any(audit.in_noise for audit in audits))
