"""Morphology of 3D masks. SciPy gives the same answers, some ten times more slowly."""

import cv2
import numpy as np


def grow(mask: np.ndarray, cells: int) -> np.ndarray:
    """Dilate by a cube that reaches `cells` each way."""
    grown = mask.copy()
    for axis in range(mask.ndim):
        rows, reach = np.moveaxis(grown, axis, 0), 0
        while step := min(reach + 1, cells - reach):  # each pass doubles the reach
            before = rows.copy(order="K")
            rows[step:] |= before[:-step]
            rows[:-step] |= before[step:]
            reach += step
    return grown


def erode(mask: np.ndarray) -> np.ndarray:
    """Take away the cells with a face on the background. Outside the array is foreground."""
    eroded = mask.copy()
    for axis in range(mask.ndim):
        rows, before = (np.moveaxis(values, axis, 0) for values in (eroded, mask))
        rows[1:] &= before[:-1]
        rows[:-1] &= before[1:]
    return eroded


def fill_planes(mask: np.ndarray, axis: int) -> np.ndarray:
    """Fill the holes of each plane along an axis."""
    planes = np.pad(
        np.ascontiguousarray(np.moveaxis(mask, axis, 0), np.uint8), [(0, 0), (1, 1), (1, 1)]
    )
    for plane in planes:
        cv2.floodFill(plane, None, (0, 0), 2)
    return np.ascontiguousarray(np.moveaxis(planes[:, 1:-1, 1:-1] != 2, 0, axis))
