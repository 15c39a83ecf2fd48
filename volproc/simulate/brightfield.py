"""Brightfield z-stacks of stained neurons, sampled from animals whose totals are known.

An animal is an ellipsoid of cells, cut into sections. As at the microscope, every n-th section is
taken from a random start, and a stack is imaged at each point of a randomly placed grid.
"""

from __future__ import annotations

import csv
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import scipy.fft
import tifffile
from scipy.spatial import cKDTree

from volproc.kernels.neurons import Neuron, paint_labels

_MARGIN_PX = 32  # rendered around the field, so that blur comes in from outside it
_SLAB_UM = 1.0
_FLATTENING = 0.55  # mounted sections shrink in z, and their cells with them
_MAX_RADIUS_UM = 7.5
_LEAST_OUTLINED_PX = 200  # nobody outlines a sliver at the image's edge
_COUNTERSTAIN = (0.9, 0.75, 0.25)  # how a bluish nuclear stain absorbs red, green and blue


@dataclass(frozen=True)
class Protocol:
    """How an animal is sampled and imaged. The defaults give about 75 stacks."""

    sections: int = 6
    """How many are sampled."""
    section_interval: int = 4
    region_um: float = 900.0
    """The width of the region, at its widest."""
    grid_step_um: float = 220.0
    field_px: int = 256
    planes: int = 5
    pixel_size_um: float = 0.33
    z_step_um: float = 2.0


@dataclass(frozen=True)
class Site:
    """Where a stack is imaged: its section, its number there, and its first pixel's place."""

    section: int
    number: int
    section_top_um: float
    y_um: float
    x_um: float


class Animal:
    """Animals differ in their cells' density and size, in stain, background, focus and noise."""

    def __init__(self, seed: int, protocol: Protocol | None = None) -> None:
        self.seed, self.protocol = seed, protocol or Protocol()
        rng = np.random.default_rng([seed, 0])
        self.thickness_um = round(rng.uniform(18, 22), 1)
        self._stain = rng.uniform(0.10, 0.19)  # optical density per µm of cell
        self._background = rng.uniform(0.004, 0.012)
        self._brown = np.array([0.45, 0.75, 1.0]) * rng.uniform(0.88, 1.12, 3)
        self._lamp = rng.uniform(190, 240) * rng.uniform(0.95, 1.0, 3)
        self._noise = rng.uniform(2, 5)
        self._blur_per_um = rng.uniform(0.4, 0.55)
        depth_um = self.protocol.sections * self.protocol.section_interval * self.thickness_um
        self._axes_um = np.array([depth_um, self.protocol.region_um, self.protocol.region_um]) / 2
        self._place_cells(rng, per_um3=rng.uniform(2.0e-4, 3.0e-4), radius_um=rng.uniform(5.2, 5.8))
        self.sites = list(self._sample(rng))

    @property
    def total(self) -> int:
        """The number of neurons in the animal."""
        return len(self._centres_um)

    def _place_cells(self, rng: np.random.Generator, per_um3: float, radius_um: float) -> None:
        count = rng.poisson(per_um3 * np.prod(2 * self._axes_um))
        unit = rng.uniform(-1, 1, (count, 3))
        layers = 0.85 + 0.15 * np.sin(5 * unit[:, 1] + rng.uniform(0, 2 * np.pi))
        unit = unit[((unit**2).sum(axis=1) < 1) & (rng.random(count) < layers)]
        centres = unit * self._axes_um
        radii = np.clip(radius_um * rng.lognormal(0, 0.13, len(unit)), 4.3, _MAX_RADIUS_UM)
        # Cells may touch, but one that would lie inside another is left out.
        unflattened = centres / [_FLATTENING, 1, 1]
        first, second = (
            cKDTree(unflattened).query_pairs(2 * _MAX_RADIUS_UM, output_type="ndarray").T
        )
        gaps = np.linalg.norm(unflattened[first] - unflattened[second], axis=1)
        keep = np.ones(len(unit), bool)
        keep[second[gaps < radii[first] + radii[second]]] = False
        self._centres_um, self._radii_um = centres[keep], radii[keep]
        self._tree = cKDTree(self._centres_um)

    def _sample(self, rng: np.random.Generator) -> Iterator[Site]:
        protocol, (half_depth, half_width, _) = self.protocol, self._axes_um
        field_um, step_um = protocol.field_px * protocol.pixel_size_um, protocol.grid_step_um
        period_um = protocol.section_interval * self.thickness_um
        start_um = -half_depth - self.thickness_um - rng.uniform(0, period_um)
        section = 0
        for top_um in np.arange(start_um, half_depth, period_um):
            nearest_um = np.clip(0, top_um, top_um + self.thickness_um)
            if abs(nearest_um) >= half_depth:
                continue
            section += 1
            # Every field that can see the region is imaged, or its rim would be undersampled.
            reach_um = half_width * math.sqrt(1 - (nearest_um / half_depth) ** 2) + _MAX_RADIUS_UM
            ys, xs = (
                np.arange(-reach_um - field_um + a, reach_um, step_um)
                for a in rng.uniform(0, step_um, 2)
            )
            corners = [
                (y, x)
                for y in ys
                for x in xs
                if math.hypot(np.clip(0, y, y + field_um), np.clip(0, x, x + field_um)) < reach_um
            ]
            for number, (y, x) in enumerate(corners, 1):
                yield Site(section, number, top_um, y, x)

    def _cells_at(self, site: Site) -> Iterator[_Cell]:
        protocol = self.protocol
        corner = np.array([site.section_top_um, site.y_um, site.x_um])
        field_um = protocol.field_px * protocol.pixel_size_um
        middle = corner + np.array([self.thickness_um, field_um, field_um]) / 2
        reach_um = field_um / 2 + _MARGIN_PX * protocol.pixel_size_um
        near = np.array(
            self._tree.query_ball_point(middle, reach_um, np.inf, return_sorted=True), int
        )
        in_section = np.abs(self._centres_um[near, 0] - middle[0]) < self.thickness_um / 2 + 4
        for index in near[in_section]:
            rng = np.random.default_rng([self.seed, 1, index])
            centre_um = self._centres_um[index] - corner
            yield _Cell(rng, centre_um, self._radii_um[index], protocol.pixel_size_um)

    def _focus_um(self) -> np.ndarray:
        """Each plane's depth in the section. The stack is in the middle of it."""
        steps = np.arange(self.protocol.planes) - (self.protocol.planes - 1) / 2
        return self.thickness_um / 2 + steps * self.protocol.z_step_um

    def truth(self, site: Site) -> list[Neuron]:
        """The cells whose centres lie in the stack, each outlined in its nearest plane."""
        neurons, size = [], self.protocol.field_px
        for cell in self._cells_at(site):
            plane = round((cell.depth_um - self._focus_um()[0]) / self.protocol.z_step_um)
            if 0 <= plane < self.protocol.planes:
                (rows, columns), inside = cell.within(0, size)
                mask = cell.radial[inside] < 1
                if mask.sum() >= _LEAST_OUTLINED_PX:
                    neurons.append(Neuron.from_mask(mask, plane, rows.start, columns.start))
        return neurons

    def image(self, site: Site) -> np.ndarray:
        """The stack, as (z, y, x, RGB) bytes."""
        protocol, size = self.protocol, self.protocol.field_px
        rng = np.random.default_rng([self.seed, 2, site.section, site.number])
        side = scipy.fft.next_fast_len(size + 2 * _MARGIN_PX, real=True)
        depths = np.arange(_SLAB_UM / 2, self.thickness_um, _SLAB_UM, dtype=np.float32)
        stain = np.zeros((len(depths), side, side), np.float32)
        for cell in self._cells_at(site):
            cell.add_to(stain, depths, self._stain * _SLAB_UM)
        coarse = rng.standard_exponential((len(depths), side // 6, side // 6), np.float32)
        for slab, grain in zip(stain, coarse, strict=True):
            texture = cv2.resize(grain, (side, side))
            slab *= 0.75 + 0.25 * texture
            slab += self._background * texture**2 * 0.5  # stained neuropil

        defocus_um = self._focus_um()[:, None] - depths
        brown = self._defocus(stain, defocus_um)
        glia, glia_depths = _glia(rng, side, self.thickness_um, protocol.pixel_size_um)
        blue = self._defocus(glia, self._focus_um()[:, None] - glia_depths)
        shading = cv2.resize(rng.uniform(0.88, 1, (3, 3)).astype(np.float32), (size, size))
        noise = rng.standard_normal((3, *brown.shape), np.float32)
        for light, lamp, a, b in zip(noise, self._lamp, self._brown, _COUNTERSTAIN, strict=True):
            light *= self._noise
            light += float(lamp) * shading * np.exp(-float(a) * brown - b * blue)
        return np.moveaxis(noise.clip(0, 255).round().astype(np.uint8), 0, -1)

    def _defocus(self, slabs: np.ndarray, defocus_um: np.ndarray) -> np.ndarray:
        """Sum the slabs as each plane sees them: a Gaussian blur that widens with the distance."""
        side, protocol = slabs.shape[-1], self.protocol
        sigma_px = np.hypot(0.25, self._blur_per_um * defocus_um) / protocol.pixel_size_um
        down, across = (
            np.exp(-2 * (np.pi * sigma_px[..., None] * frequencies) ** 2).astype(np.float32)
            for frequencies in (np.fft.fftfreq(side), np.fft.rfftfreq(side))
        )
        down[down < 1e-6], across[across < 1e-6] = 0, 0  # subnormal numbers are slow
        spectra = scipy.fft.rfft2(slabs)
        seen = [
            (spectra * (d[:, :, None] * a[:, None, :])).sum(axis=0)
            for d, a in zip(down, across, strict=True)
        ]
        field = slice(_MARGIN_PX, _MARGIN_PX + protocol.field_px)
        return scipy.fft.irfft2(np.stack(seen), (side, side))[:, field, field]


class _Cell:
    """A lumpy, flattened ellipsoid with a darker nucleus and a pale nucleolus."""

    def __init__(
        self, rng: np.random.Generator, centre_um: np.ndarray, radius_um: float, pixel_um: float
    ) -> None:
        self.depth_um, self._half_depth_um = float(centre_um[0]), float(radius_um * _FLATTENING)
        radius_px, (y, x) = float(radius_um / pixel_um), (centre_um[1:] / pixel_um).tolist()
        reach = math.ceil(1.35 * radius_px)
        self._top, self._left = round(y) - reach, round(x) - reach
        steps = np.arange(2 * reach + 1, dtype=np.float32)
        dy, dx = (steps + self._top - y)[:, None], steps + self._left - x
        angle, edge = np.arctan2(dy, dx), 1.0
        for lobes, most in ((2, 0.18), (3, 0.09), (5, 0.03)):
            edge = edge + rng.uniform(0, most) * np.cos(lobes * angle + rng.uniform(0, 2 * np.pi))
        self.radial = np.hypot(dy, dx) / (radius_px * edge)
        self._strength = rng.lognormal(0, 0.25)
        self._nucleus = rng.uniform(0, 0.6)

    def within(self, start: int, stop: int) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """The part of the cell's patch in a square: as slices of the square, and of the patch."""
        outer, inner = [], []
        for corner in (self._top, self._left):
            first = max(corner, start)
            last = max(min(corner + len(self.radial), stop), first)
            outer.append(slice(first - start, last - start))
            inner.append(slice(first - corner, last - corner))
        return tuple(outer), tuple(inner)

    def add_to(self, stain: np.ndarray, depths_um: np.ndarray, density: float) -> None:
        (rows, columns), inside = self.within(-_MARGIN_PX, stain.shape[-1] - _MARGIN_PX)
        height = (depths_um - self.depth_um) / self._half_depth_um
        slabs = slice(*np.searchsorted(height, [-1.05, 1.05]))
        distance = np.sqrt(self.radial[inside] ** 2 + height[slabs, None, None] ** 2)
        body, nucleus, nucleolus = (np.clip((r - distance) * 10 + 0.5, 0, 1) for r in (1, 0.7, 0.2))
        amount = body + self._nucleus * nucleus - nucleolus
        stain[slabs, rows, columns] += density * self._strength * amount


def _glia(
    rng: np.random.Generator, side: int, thickness_um: float, pixel_um: float
) -> tuple[np.ndarray, np.ndarray]:
    """Small counterstained nuclei, which are not neurons, at a few depths."""
    slabs = np.zeros((4, side, side), np.float32)
    for slab in slabs:
        for _ in range(rng.poisson(2e-4 * (side * pixel_um) ** 2)):
            centre, axes = rng.uniform(0, side, 2), rng.uniform(4, 7, 2) / pixel_um
            shape = (centre.tolist(), axes.tolist(), rng.uniform(0, 180))
            cv2.ellipse(slab, shape, rng.uniform(0.2, 0.6), cv2.FILLED)
    return slabs, rng.uniform(0, thickness_um, len(slabs))


def write_study(
    folder: str | os.PathLike[str],
    seeds: range | list[int],
    protocol: Protocol | None = None,
) -> dict[str, int]:
    """Write animal/section/stack TIFFs, their truths, and `design.csv`. Returns the true totals."""
    protocol, totals, rows = protocol or Protocol(), {}, []
    for seed in seeds:
        animal, name = Animal(seed, protocol), f"mouse{seed}"
        totals[name] = animal.total
        for site in animal.sites:
            section = Path(folder, name, f"section{site.section}")
            section.mkdir(parents=True, exist_ok=True)
            pixels = animal.image(site)
            labels = paint_labels(animal.truth(site), pixels.shape[:3]).astype(np.uint16)
            tifffile.imwrite(
                section / f"stack{site.number}.tif",
                pixels,
                photometric="rgb",
                metadata={"axes": "ZYXS"},
            )
            tifffile.imwrite(
                section / f"stack{site.number}_truth.tif",
                labels,
                photometric="minisblack",
                metadata={"axes": "ZYX"},
                compression="zlib",
            )
        stated = ("section_interval", "grid_step_um", "pixel_size_um", "z_step_um")
        rows.append(
            {"animal": name, "thickness_um": animal.thickness_um}
            | {key: getattr(protocol, key) for key in stated}
        )
    with Path(folder, "design.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return totals
