"""Between outlines and pixels, by ImageJ's rule: a pixel is inside if its centre is.

A ring is a closed (n, 2) array of (x, y) points, where pixel (0, 0) spans 0 to 1 on each axis.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from volproc.grid import Box

CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_TIE = 1e-8  # a centre exactly on an edge belongs to the side on its left, as in ImageJ


def ring_bounds(rings: Sequence[np.ndarray]) -> Box:
    """The (y, x) box that holds every pixel of the rings."""
    points = np.concatenate(rings)[:, ::-1]
    start, stop = np.floor(points.min(axis=0)), np.ceil(points.max(axis=0))
    return Box(tuple(map(int, start)), tuple(map(int, stop)))


def fill_rings(rings: Sequence[np.ndarray], box: Box) -> np.ndarray:
    """Mark the pixels of a (y, x) box that an odd number of the rings enclose.

    >>> square = np.array([[1, 0], [3, 0], [3, 1], [1, 1]])
    >>> fill_rings([square], Box.of((2, 4))).astype(int).tolist()
    [[0, 1, 1, 0], [0, 0, 0, 0]]
    """
    height, width = box.shape
    origin = np.array(box.start[::-1], float)
    x0, y0 = (np.concatenate(rings) - origin).T
    x1, y1 = (np.concatenate([np.roll(ring, -1, axis=0) for ring in rings]) - origin).T
    first, last = np.floor(np.sort([y0, y1], axis=0) + 0.5).clip(0, height).astype(int)
    spans = last - first
    edge = np.repeat(np.arange(len(spans)), spans)
    rows = np.arange(len(edge)) - np.repeat(spans.cumsum() - spans - first, spans)
    crossings = x0[edge] + (rows + 0.5 - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    columns = np.floor(crossings + 0.5 + _TIE).clip(0, width).astype(int)
    flips = np.zeros((height, width + 1), bool)
    np.logical_xor.at(flips, (rows, columns), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :width]


def trace_rings(mask: np.ndarray) -> list[np.ndarray]:
    """Trace the pixel edges round a mask's pieces and holes. `fill_rings` gives the mask back.

    >>> trace_rings(np.array([[0, 1, 1], [0, 0, 0]]))[0].tolist()
    [[1, 0], [1, 1], [3, 1], [3, 0]]
    """
    # OpenCV follows pixel centres. At twice the size, each border pixel lies at one corner.
    doubled = mask.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    rings = [(contour.reshape(-1, 2).astype(np.int32) + 1) // 2 for contour in contours]
    return [ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)] for ring in rings]


def renumber(labels: np.ndarray) -> np.ndarray:
    """Number the objects from 1, in the order of their ids.

    >>> renumber(np.array([70_001, 0, 70_000])).tolist()
    [2, 0, 1]
    """
    inside = labels > 0
    numbered = np.zeros(labels.shape, np.int32)
    numbered[inside] = np.unique(labels[inside], return_inverse=True)[1] + 1
    return numbered
