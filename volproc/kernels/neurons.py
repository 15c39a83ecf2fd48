"""Neurons as outlines in their planes of best focus, and the steps that find them in masks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True, eq=False)
class Neuron:
    """A solid shape in one plane."""

    plane: int
    outline: np.ndarray
    """Every pixel of its border, in order, as int32 (x, y)."""
    area_px: int
    y: float
    x: float

    @classmethod
    def from_mask(cls, mask: np.ndarray, plane: int, top: int = 0, left: int = 0) -> Neuron:
        """The largest piece of a mask whose corner is at (top, left), with its holes filled."""
        pieces, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        border = max(pieces, key=cv2.contourArea)
        solid = np.zeros(mask.shape, np.uint8)
        cv2.drawContours(solid, [border], 0, 1, cv2.FILLED)
        moments = cv2.moments(solid, binaryImage=True)
        area = moments["m00"]
        outline = border[:, 0] + np.array([left, top], np.int32)
        y, x = top + moments["m01"] / area, left + moments["m10"] / area
        return cls(plane, outline, round(area), y, x)

    @property
    def circle_fill(self) -> float:
        """The share of its minimum enclosing circle that it fills."""
        radius = cv2.minEnclosingCircle(self.outline)[1] + 0.5  # out to the pixels' edges
        return self.area_px / (math.pi * radius**2)

    def touches_edge(self, height: int, width: int) -> bool:
        left, top, columns, rows = cv2.boundingRect(self.outline)
        return top == 0 or left == 0 or top + rows == height or left + columns == width

    def paint(self, plane: np.ndarray, value: int, top: int = 0, left: int = 0) -> None:
        cv2.drawContours(plane, [self.outline], 0, value, cv2.FILLED, offset=(-left, -top))


def paint_labels(
    neurons: Sequence[Neuron], shape: Sequence[int], start: Sequence[int] = (0, 0, 0)
) -> np.ndarray:
    """A (z, y, x) box of labels in which the neurons are 1..N. Small ones lie over large ones."""
    labels = np.zeros(shape, np.int32)
    for index in sorted(range(len(neurons)), key=lambda i: -neurons[i].area_px):
        if 0 <= (z := neurons[index].plane - start[0]) < shape[0]:
            neurons[index].paint(labels[z], index + 1, *start[1:])
    return labels


@dataclass(frozen=True)
class Limits:
    """The numbers in the three steps after the network. The defaults are the paper's."""

    threshold: float = 0.5
    min_area_px: int = 500
    min_edge_area_px: int = 200
    max_area_px: int | None = None
    """Blobs are not merged into anything larger."""
    min_merge_overlap: float = 0.0
    """The share of the smaller blob that must lie over the bigger. 0 is any overlap."""
    min_circle_fill: float = 0.3


@dataclass
class _Blob:
    plane: int
    top: int
    left: int
    bottom: int
    right: int
    mask: np.ndarray
    area_px: int
    mass: float
    """The sum of the network's probabilities in it."""

    def view(self, top: int, left: int, bottom: int, right: int) -> np.ndarray:
        return self.mask[top - self.top : bottom - self.top, left - self.left : right - self.left]

    def overlap_px(self, other: _Blob) -> int:
        if not (
            self.top < other.bottom
            and other.top < self.bottom
            and self.left < other.right
            and other.left < self.right
        ):
            return 0
        top, bottom = max(self.top, other.top), min(self.bottom, other.bottom)
        left, right = max(self.left, other.left), min(self.right, other.right)
        shared = (top, left, bottom, right)
        return int(np.count_nonzero(self.view(*shared) & other.view(*shared)))

    def absorb(self, other: _Blob) -> None:
        top, left = min(self.top, other.top), min(self.left, other.left)
        bottom, right = max(self.bottom, other.bottom), max(self.right, other.right)
        mask = np.zeros((bottom - top, right - left), bool)
        for part in (self, other):
            rows = slice(part.top - top, part.bottom - top)
            mask[rows, part.left - left : part.right - left] |= part.mask
        self.top, self.left, self.bottom, self.right = top, left, bottom, right
        self.mask, self.area_px = mask, int(np.count_nonzero(mask))


def lean_inwards(probabilities: np.ndarray, logit: float) -> None:
    """Share out again, in place, what each end plane and its neighbour hold between them.

    `logit` is added to the log-odds of the neighbour. The sum is kept, and so are the outlines.

    >>> planes = np.full((5, 1), 0.4)
    >>> lean_inwards(planes, math.log(3))
    >>> planes.ravel().round(3).tolist()
    [0.2, 0.6, 0.4, 0.6, 0.2]
    """
    if not logit or len(probabilities) < 3:
        return
    for end, inner in (probabilities[:2], probabilities[:-3:-1]):
        both = end + inner
        end *= both / (end + math.exp(logit) * inner + 1e-12)
        np.subtract(both, end, out=inner)


def find_neurons(probabilities: Iterable[np.ndarray], limits: Limits) -> list[Neuron]:
    """Turn each plane's probabilities into neurons, in raster order of their first pixels.

    1. Drop small blobs.
    2. Merge blobs that overlap in consecutive planes, into the plane of the bigger.
    3. Fill holes, and drop blobs that fill little of their enclosing circle.

    The bigger is the one with more probability. A cell between two planes is whole in both at a
    low threshold, and its areas would choose between them at random.
    """
    blobs = [
        blob for z, plane in enumerate(probabilities) for blob in _large_blobs(plane, z, limits)
    ]
    solid = [Neuron.from_mask(b.mask, b.plane, b.top, b.left) for b in _merge(blobs, limits)]
    neurons = [neuron for neuron in solid if neuron.circle_fill >= limits.min_circle_fill]
    return sorted(neurons, key=lambda n: (n.plane, n.outline[0, 1], n.outline[0, 0]))


def _large_blobs(probability: np.ndarray, plane: int, limits: Limits) -> Iterator[_Blob]:
    mask = probability > limits.threshold
    # Tracing borders touches far fewer pixels than labelling would, in a plane this sparse.
    borders, tree = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for index, border in enumerate(borders):
        if tree[0, index, 3] >= 0:  # the border of a hole
            continue
        left, top, columns, rows = cv2.boundingRect(border)
        at_edge = 0 in (top, left) or top + rows == mask.shape[0] or left + columns == mask.shape[1]
        least_px = limits.min_edge_area_px if at_edge else limits.min_area_px
        if rows * columns < least_px:
            continue
        own = np.zeros((rows, columns), np.uint8)
        cv2.drawContours(own, borders, index, 1, cv2.FILLED, cv2.LINE_8, tree, 1, (-left, -top))
        area_px = cv2.countNonZero(own)
        if area_px >= least_px:
            mass = cv2.mean(probability[top : top + rows, left : left + columns], own)[0] * area_px
            yield _Blob(plane, top, left, top + rows, left + columns, own.view(bool), area_px, mass)


def _merge(blobs: list[_Blob], limits: Limits) -> list[_Blob]:
    """Biggest first, so that a faint blob between two cells joins one and does not link them."""
    kept: dict[int, list[_Blob]] = {}
    for blob in sorted(blobs, key=lambda blob: -blob.mass):
        host, most_px = None, limits.min_merge_overlap * blob.area_px
        for other in (*kept.get(blob.plane - 1, ()), *kept.get(blob.plane + 1, ())):
            shared_px = blob.overlap_px(other)
            merged_px = blob.area_px + other.area_px - shared_px
            if shared_px > most_px and merged_px <= (limits.max_area_px or math.inf):
                host, most_px = other, shared_px
        if host is None:
            kept.setdefault(blob.plane, []).append(blob)
        else:
            host.absorb(blob)
    return [blob for plane in kept.values() for blob in plane]
