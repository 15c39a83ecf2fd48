"""Looks for blebs that the screen would miss, and sets the screen from what it finds."""

from __future__ import annotations

import cv2
import numpy as np

from volproc.kernels.outlines import CROSS
from volproc.kernels.screening import Audit, bin_plane
from volproc.models.bleb_finder import BlebFinder, Tile
from volproc.models.blebnet import SCOUT_CELL_PX

_NEAREST_CELLS = 16
_BRIGHTEST_CELLS = 8


def audit_tiles(finder: BlebFinder, planes: np.ndarray, cutoff: float) -> Audit:
    """Run the exact network where the screen would, and where it is most likely to be wrong.

    A random sample holds almost no blebs. So the skipped cells that are looked at are those
    nearest the cut-off and, in case the scout is blind, those that most outshine their surround.
    """
    tiles = [Tile(plane, finder.halo_px) for plane in planes]
    logits = np.stack([finder.scout(plane, skip_noise=False) for plane in planes])  # type: ignore[misc]
    wanted = logits > cutoff
    taken = _surround(wanted)
    shine = np.stack([_shine(plane, finder.halo_px // SCOUT_CELL_PX) for plane in planes])
    for scores, count in ((logits, _NEAREST_CELLS), (shine, _BRIGHTEST_CELLS)):
        peaks = np.stack([plane == cv2.dilate(plane, np.ones((3, 3))) for plane in scores])
        ranked = np.argsort(np.where(peaks & ~taken, -scores, np.inf), axis=None, kind="stable")
        wanted.ravel()[ranked[:count]] = True
        taken = _surround(wanted)
    for tile, cells in zip(tiles, wanted, strict=True):
        tile.wanted = cells
    finder.compute_wanted(tiles)
    audit = Audit()
    for tile, cell_logits in zip(tiles, logits, strict=True):
        found = _outline_logits(tile, cell_logits)
        audit.scout_logits += found
        if found and finder.scout(tile.pixels, skip_noise=True) is None:
            audit.in_noise += len(found)
    return audit


def _surround(cells: np.ndarray) -> np.ndarray:
    square = np.ones((3, 3))
    return np.stack([cv2.dilate(plane.view(np.uint8), square) for plane in cells]) > 0


def _shine(plane: np.ndarray, halo_cells: int) -> np.ndarray:
    cells = np.nan_to_num(bin_plane(plane.astype(np.float32), SCOUT_CELL_PX), posinf=0, neginf=0)
    return (cells - cv2.medianBlur(cells, 5))[halo_cells:-halo_cells, halo_cells:-halo_cells]


def _outline_logits(tile: Tile, cell_logits: np.ndarray) -> list[float]:
    opened = cv2.morphologyEx(np.unpackbits(tile.bits, axis=1), cv2.MORPH_OPEN, CROSS)
    count, outlines = cv2.connectedComponents(opened)
    y, x = np.nonzero(outlines)
    highest = np.full(count, -np.inf)
    owners = outlines[y, x].astype(int)
    np.maximum.at(highest, owners, cell_logits[y // SCOUT_CELL_PX, x // SCOUT_CELL_PX])
    # What the tile's edge cuts is mostly outside it, where the scout would have seen it.
    cut = np.concatenate([outlines[[0, -1]].ravel(), outlines[:, [0, -1]].ravel(), [0]])
    return np.delete(highest, cut).tolist()
