"""Crops of annotated planes, with the paper's edge weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from volproc.grid import Box
from volproc.training import augment

CROP_PX = 96
_BORDER_PX = 4
"""A crop's border is not scored: an axon that it cuts short looks like a bleb."""
_OVERHANG_PX = 20
_MAX_INTENSITY = 1e4
_NEARNESS = (np.exp(1 - np.arange(256) / 10) + 0.01).astype(np.float32)
_PX_PER_LOOKALIKE = 4000


@dataclass(frozen=True, eq=False)
class Plane:
    image: np.ndarray
    """Standardised, in float16."""
    distance_px: np.ndarray
    """To the nearest bleb, in uint8, and so 0 inside one."""
    blebs: np.ndarray
    """The (y, x) centre of each."""
    lookalikes: np.ndarray
    """The (y, x) of the brightest spots that are not blebs, which uniform crops seldom meet."""

    @classmethod
    def of(cls, standardised: np.ndarray, mask: np.ndarray) -> Plane:
        image = standardised.clip(-_MAX_INTENSITY, _MAX_INTENSITY)
        distance = cv2.distanceTransform((mask == 0).view(np.uint8), cv2.DIST_L2, 3)
        distance = np.ceil(distance).clip(0, 255).astype(np.uint8)
        centres = cv2.connectedComponentsWithStats((mask != 0).view(np.uint8))[3][1:, ::-1]
        spots = cv2.GaussianBlur(image, (0, 0), 2.5) - cv2.blur(image, (41, 41))
        peaks = (spots == cv2.dilate(spots, np.ones((11, 11), np.uint8))) & (distance > 6)
        brightest = np.argsort(-spots[peaks])[: image.size // _PX_PER_LOOKALIKE]
        lookalikes = np.argwhere(peaks)[brightest]
        return cls(image.astype(np.float16), distance, centres.astype(int), lookalikes)

    @property
    def mask(self) -> np.ndarray:
        return self.distance_px == 0


def edge_weights(distance_px: np.ndarray) -> np.ndarray:
    """Weigh pixels near blebs more, as the authors' code does. Background never falls below 0.5.

    >>> edge_weights(np.array([0, 1, 10, 200])).round(2).tolist()
    [0.88, 1.29, 0.82, 0.5]
    """
    nearness = _NEARNESS[distance_px]
    return (nearness / nearness.mean() + (distance_px > 0)).astype(float) / 2


class Crops:
    """Draws crops round blebs, round their lookalikes, and anywhere."""

    def __init__(
        self, planes: Sequence[Plane], *, degraded_share: float = 0.5, misjudgement: float = 0.6
    ) -> None:
        self.planes, self.degraded_share, self.misjudgement = planes, degraded_share, misjudgement
        counts = [(len(p.blebs), len(p.lookalikes), p.image.size) for p in planes]
        self._running = np.cumsum(counts, axis=0).T

    def draw(
        self, rng: np.random.Generator, size_px: int, shares: Sequence[float] = (0.45, 0.35, 0.2)
    ) -> list[np.ndarray]:
        """Give an augmented float32 crop and its distances. `shares` are of the three kinds."""
        kind = int(np.searchsorted(np.cumsum(shares), rng.random() * sum(shares)))
        kind = kind if self._running[kind, -1] else 2
        running = self._running[kind]
        plane = self.planes[np.searchsorted(running, rng.integers(running[-1]), "right")]
        shape = np.array(plane.image.shape)
        sites = (plane.blebs, plane.lookalikes, [rng.integers(shape)])[kind]
        start = sites[rng.integers(len(sites))] - rng.integers(size_px // 8, size_px * 7 // 8, 2)
        # Inference mirrors a plane at its border, which makes shapes that no tissue has.
        start = start.clip(-_OVERHANG_PX, np.maximum(shape - size_px, 0) + _OVERHANG_PX)
        box = Box.at(np.minimum(start, shape - 1).tolist(), (size_px, size_px))
        image = box.cut_mirrored(plane.image).astype(np.float32)
        distance = box.cut_mirrored(plane.distance_px)
        if rng.random() < self.degraded_share:
            image = augment.degrade(rng, image)
        image = augment.misjudge_intensity(rng, image, self.misjudgement)
        return augment.turn(rng, image, distance)

    def batch(self, rng: np.random.Generator, count: int) -> list[np.ndarray]:
        """Give images (n, 1, y, x), and targets and weights (n, y, x)."""
        images, targets, weights = np.zeros((3, count, CROP_PX, CROP_PX), np.float32)
        scored = (slice(_BORDER_PX, -_BORDER_PX),) * 2
        for index in range(count):
            images[index], distance = self.draw(rng, CROP_PX)
            targets[index] = distance == 0
            weights[index][scored] = edge_weights(distance[scored])
        return [images[:, None], targets, weights]
