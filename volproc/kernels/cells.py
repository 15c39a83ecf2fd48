"""Cells in one frame: what the network learns to draw, and the steps from its mask to labels.

A mask is 0 on background, `CELL` on a cell and `CORE` well inside one. Cells that touch form one
blob, but their cores stay apart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage
from skimage.feature import peak_local_max
from skimage.segmentation import watershed

from volproc.kernels.outlines import CROSS

CELL, CORE = 1, 2
MIN_AREA_RATIO = 0.25
"""Low, since the edge cuts cells, and other sequences have smaller ones."""
_CORE_DEPTH = 0.35


@dataclass(frozen=True)
class CellLimits:
    """The sizes in the steps after the network. The defaults are the paper's."""

    min_area_px: int = 438
    split_area_px: int | None = 3000
    """Larger blobs are split at the peaks of their distance transform, if they have no cores."""


@dataclass(frozen=True)
class CellSizes:
    """The areas that training measured."""

    smallest_cell_px: int
    mean_cell_px: int

    def limits(
        self, min_area_ratio: float = MIN_AREA_RATIO, split_area_ratio: float | None = None
    ) -> CellLimits:
        """The paper's ratios are 1 and 2."""
        split_px = None if split_area_ratio is None else round(split_area_ratio * self.mean_cell_px)
        return CellLimits(round(min_area_ratio * self.smallest_cell_px), split_px)


def cell_edges(labels: np.ndarray) -> np.ndarray:
    """Mark the pixels that have a neighbour with another label."""
    return cv2.morphologyEx(labels.astype(np.float32), cv2.MORPH_GRADIENT, CROSS) > 0


def cell_cores(labels: np.ndarray) -> np.ndarray:
    """Shrink each cell by about a third of its own inner radius."""
    inner = (labels > 0) & ~cell_edges(labels)
    depth_px = _distance_to_zero(inner)[inner] + np.float32(0.5)
    cells = labels[inner]
    radius_px = np.zeros(int(labels.max()) + 1, np.float32)
    np.maximum.at(radius_px, cells, depth_px)
    inner[inner] = depth_px >= _CORE_DEPTH * radius_px[cells]
    return inner


def encode_mask(probabilities: Sequence[np.ndarray] | np.ndarray, threshold: float) -> np.ndarray:
    """Make a mask from the probability of a cell and, if there is a second map, of a core."""
    mask = (probabilities[0] > threshold).view(np.uint8)
    if len(probabilities) > 1:
        mask += mask & (probabilities[1] > 0.5)
    return mask


def find_cells(mask: np.ndarray, limits: CellLimits) -> np.ndarray:
    """Label the cells of a whole frame."""
    return split_blobs(mask, cv2.connectedComponents(mask, connectivity=8)[1], limits)


def split_blobs(mask: np.ndarray, blobs: np.ndarray, limits: CellLimits) -> np.ndarray:
    """Drop small blobs, fill holes and split. `blobs` numbers whole 8-connected blobs of `mask`."""
    cells = np.zeros(blobs.shape, np.int32)
    count = 0
    for number, region in enumerate(ndimage.find_objects(blobs), 1):
        blob = blobs[region] == number
        if np.count_nonzero(blob) >= limits.min_area_px:
            pieces = _split_blob(mask[region], blob, limits)
            np.add(pieces, count, out=cells[region], where=pieces > 0)
            count += pieces.max()
    return cells


def _split_blob(mask: np.ndarray, blob: np.ndarray, limits: CellLimits) -> np.ndarray:
    """With several cores, holes are filled cell by cell, so that a gap among cells stays a gap."""
    cores = blob & (mask == CORE)
    count, seeds = cv2.connectedComponents(cores.view(np.uint8), connectivity=4)
    free = _free_of_islands(mask, blob, limits)
    if count > 2:
        cells = _flood(_distance_to_zero(~cores), seeds, blob, limits)
        for cell, region in enumerate(ndimage.find_objects(cells), 1):
            if region:
                part = cells[region]
                part[_solid(part == cell) & (part == 0) & free[region]] = cell
        return cells
    solid = _solid(blob) & free
    if count == 2 or np.count_nonzero(solid) <= (limits.split_area_px or math.inf):
        return solid.astype(np.int32)
    depth_px = _distance_to_zero(np.pad(solid, 1))[1:-1, 1:-1]
    spacing_px = max(round(math.sqrt(limits.min_area_px / math.pi)), 1)
    peaks = peak_local_max(depth_px, min_distance=spacing_px, exclude_border=False)
    seeds[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return _flood(-depth_px, seeds, solid, limits) if len(peaks) else solid.astype(np.int32)


def _flood(
    height: np.ndarray, seeds: np.ndarray, blob: np.ndarray, limits: CellLimits
) -> np.ndarray:
    """A watershed in which a piece too small for a cell goes to its neighbours."""
    cells = watershed(height, seeds, connectivity=2, mask=blob)
    areas_px = np.bincount(cells[blob])
    small = areas_px < limits.min_area_px
    small[areas_px.argmax()] = False
    if small[1:].any():
        cells = watershed(height, np.where(small[cells], 0, cells), connectivity=2, mask=blob)
    return cells


def _free_of_islands(mask: np.ndarray, blob: np.ndarray, limits: CellLimits) -> np.ndarray:
    """Where filling may go: a blob in a hole stays its own cell, unless it is too small."""
    islands = (mask > 0) & ~blob
    if islands.any():
        islands &= _solid(blob)
    if islands.any():
        _, parts = cv2.connectedComponents(islands.view(np.uint8))
        islands = _solid(islands & (np.bincount(parts.ravel()) >= limits.min_area_px)[parts])
    return ~islands


def _solid(shape: np.ndarray) -> np.ndarray:
    borders, _ = cv2.findContours(shape.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(np.zeros(shape.shape, np.uint8), borders, -1, 1, cv2.FILLED) > 0


def _distance_to_zero(values: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform(values.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
