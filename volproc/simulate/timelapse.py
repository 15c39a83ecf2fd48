"""A fluorescence time-lapse of nuclei that wander, jostle and divide, with its true labels."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from volproc.grid import Box

_CELL = np.dtype(
    [("yx", "f8", (2,)), *((name, "f8") for name in ("radius", "stretch", "angle", "brightness"))]
)
_DIVISION_RATE = 0.004
_BACKGROUND = 0.12
_OFFSET = 100


@dataclass(frozen=True)
class Timelapse:
    frames: np.ndarray
    """(t, y, x), uint16."""
    labels: np.ndarray
    """(t, y, x), uint16. A cell keeps its label from frame to frame."""


def simulate_timelapse(
    shape: tuple[int, int, int] = (24, 256, 256),
    *,
    radius_px: float = 12.0,
    coverage: float = 0.2,
    photons: float = 40.0,
    seed: int = 0,
) -> Timelapse:
    """Simulate a sequence. From a `coverage` of about 0.5, most cells touch a neighbour.

    `photons` is a typical cell's signal in a pixel of the first frame; it bleaches to two thirds.
    """
    rng = np.random.default_rng(seed)
    count, extent = shape[0], shape[1:]
    cells = np.zeros(max(round(coverage * math.prod(extent) / (math.pi * radius_px**2)), 1), _CELL)
    cells["yx"] = rng.random((len(cells), 2)) * extent
    cells["radius"] = grown_px = radius_px * rng.lognormal(0, 0.18, len(cells))
    cells["stretch"] = rng.uniform(1, 1.3, len(cells))
    cells["angle"] = rng.uniform(0, math.pi, len(cells))
    cells["brightness"] = rng.lognormal(0, 0.45, len(cells))
    haze = _BACKGROUND * np.exp(0.4 * _smooth_noise(rng, extent, 6 * radius_px))
    frames, labels = np.empty(shape, np.uint16), np.empty(shape, np.uint16)
    for t in range(count):
        for _ in range(3 if t else 20):
            _jostle(cells, extent)
        labels[t], light = _draw(cells, extent, seed)
        light = cv2.GaussianBlur(light, (0, 0), 0.6 + 0.03 * radius_px) + haze
        counts = rng.poisson(light * photons * (1 - t / count / 3))
        frames[t] = np.rint(counts + rng.normal(_OFFSET, 1.5, extent))

        cells["yx"] += rng.normal(0, 0.1 * radius_px, (len(cells), 2))
        cells["angle"] += rng.normal(0, 0.06, len(cells))
        cells["radius"] += 0.04 * (grown_px - cells["radius"])
        dividing = rng.random(len(cells)) < _DIVISION_RATE
        cells["radius"][dividing] /= math.sqrt(2)
        daughters = cells[dividing]
        daughters["yx"] += rng.normal(0, 0.3 * radius_px, (len(daughters), 2))
        cells, grown_px = np.append(cells, daughters), np.append(grown_px, grown_px[dividing])
    return Timelapse(frames, labels)


def _smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], scale_px: float) -> np.ndarray:
    coarse = rng.normal(size=[math.ceil(n / scale_px) + 1 for n in shape])
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _jostle(cells: np.ndarray, extent: tuple[int, ...]) -> None:
    """Push apart cells that overlap by more than a squeeze."""
    centres, radii = cells["yx"], cells["radius"]
    first, second = KDTree(centres).query_pairs(2 * radii.max(), output_type="ndarray").T
    apart = centres[first] - centres[second]
    distance = np.linalg.norm(apart, axis=1) + 1e-9
    overlap = np.maximum(0.9 * (radii[first] + radii[second]) - distance, 0)
    push = apart * (0.4 * overlap / distance)[:, None]
    np.add.at(centres, first, push)
    np.subtract.at(centres, second, push)
    np.clip(centres, 0, np.subtract(extent, 1), out=centres)


def _draw(cells: np.ndarray, extent: tuple[int, ...], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each pixel to the cell that it is deepest in, and that cell's mottled light."""
    labels, light = np.zeros(extent, np.uint16), np.zeros(extent)
    nearest = np.ones(extent)
    waves = np.random.default_rng([seed, 1]).normal(0, 4, (len(cells), 3, 4))
    for index, (centre, radius, stretch, angle, brightness) in enumerate(cells):
        reach_px = math.ceil(radius * stretch) + 1
        box = Box.at(centre.astype(int).tolist(), (1, 1)).grow((reach_px,) * 2).clip(extent)
        y, x = (axis - c for axis, c in zip(np.ogrid[box.slices], centre, strict=True))
        along = (x * math.cos(angle) + y * math.sin(angle)) / (radius * stretch)
        across = (y * math.cos(angle) - x * math.sin(angle)) * stretch / radius
        reach = along**2 + across**2
        own = reach < nearest[box.slices]
        u, v, phase = waves[index]
        mottle = np.cos(along[own, None] * u + across[own, None] * v + phase).sum(axis=1)
        nearest[box.slices][own] = reach[own]
        labels[box.slices][own] = index + 1
        light[box.slices][own] = brightness * (1 + 0.1 * mottle) * (1 - 0.45 * reach[own])
    return labels, light
