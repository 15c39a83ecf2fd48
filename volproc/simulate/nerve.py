"""A simulated nerve with known answers, drawn tile by tile as it is read, at any size.

>>> nerve = simulate_nerve(shape=(16, 128, 192), blebs_per_mvox=100, seed=1)
>>> image, labels = nerve.arrays()
>>> image.shape, int(labels.max()) == len(nerve.blebs["label"]) > 0
((16, 128, 192), True)
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import cv2
import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, round_up
from volproc.io.fingerprint import digest
from volproc.io.image import Image, ImageInfo
from volproc.io.settings import build_parameters
from volproc.simulate import nerve_marks as marks
from volproc.simulate.nerve_course import Course
from volproc.simulate.nerve_objects import place_spots
from volproc.simulate.nerve_settings import NerveSettings

Layer = Literal["image", "labels", "tissue"]

_TILE_PX = 512
_HALO_PX = 8
_COARSE_PX = 4
_TEXTURE_PX = 512
_TEXTURE_PLANES = 3
_READ_NOISE_PHOTONS = 1.5
_DIMMEST_TISSUE = 0.3
"""Spots in darker tissue are as bright as they would be in this."""
_RIM_COUNTS = {8: 60, 12: 500, 16: 2000}


def simulate_nerve(**settings: Any) -> Nerve:
    """Simulate a nerve. The arguments are the fields of `NerveSettings`."""
    chosen = build_parameters(NerveSettings, settings)
    if min(chosen.shape) < 1 or chosen.shape[2] <= 2 * (chosen.margin_px + chosen.eye_radius_px):
        raise VolprocError(f"A volume of {chosen.shape} has no room for the nerve. Enlarge it.")
    if chosen.voxel_size_um[1] != chosen.voxel_size_um[2] or min(chosen.voxel_size_um) <= 0:
        raise VolprocError("Give the simulated voxel a size above 0, and the same in y and x.")
    return Nerve(chosen)


@dataclass(frozen=True)
class Nerve:
    settings: NerveSettings

    @property
    def image(self) -> Image:
        return NerveImage(self.settings, "image")

    @property
    def labels(self) -> Image:
        """Each bleb, out to half its peak brightness."""
        return NerveImage(self.settings, "labels")

    @property
    def tissue(self) -> Image:
        """1 inside the nerve and the eye."""
        return NerveImage(self.settings, "tissue")

    @property
    def blebs(self) -> dict[str, np.ndarray]:
        """The columns of the true table. `along_um` is NaN in the eye."""
        spots = _scene(self.settings).spots
        blebs = spots[spots["label"] > 0]
        return {
            **{name: blebs[name] for name in ("label", "z", "y", "x", "contrast")},
            "voxels": np.array([_count_voxels(bleb) for bleb in blebs], np.int64),
            "diameter_px": 2 * blebs["short_px"],
            "along_um": blebs["along_px"] * self.settings.voxel_size_um[1],
        }

    @property
    def length_um(self) -> float:
        """Of the centre line, without the eye."""
        return Course(self.settings).length_px * self.settings.voxel_size_um[1]

    @property
    def volume_um3(self) -> float:
        """Of the whole tube, without the eye: all of it is imaged if the margin is wide enough."""
        return Course(self.settings).volume_px3 * self.settings.voxel_size_um[1] ** 3

    def centre_line(self, points: int = 200) -> np.ndarray:
        """Evenly spaced (z, y, x) positions in voxels, from the start to the end."""
        course, zero = Course(self.settings), np.zeros(points)
        line = course.place(np.linspace(0, course.length_px, points), zero, zero)
        return line / (course.plane_px, 1, 1)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The whole image and its labels, as (z, y, x) arrays."""
        box = Box.of(self.image.info.shape)
        return self.image.read(box, 0)[0], self.labels.read(box, 0)[0]


class NerveImage(Image):
    """Tiles are anchored to the origin, so a voxel is the same whichever box it is read in."""

    def __init__(self, settings: NerveSettings, layer: Layer) -> None:
        self.settings, self.layer = settings, layer
        self.name = f"simulated nerve {settings.seed} ({layer})"
        dtype = {"image": "u1" if settings.bits == 8 else "u2", "labels": "u4", "tissue": "u1"}
        self.info = ImageInfo(
            (1, *settings.shape), np.dtype(dtype[layer]), voxel_size_um=settings.voxel_size_um
        )
        self.grain = (1, 1, _TILE_PX, _TILE_PX)

    def fingerprint(self) -> str:
        return digest(self.settings, self.layer)

    def read(self, box: Box, channel: int) -> np.ndarray:
        result = np.empty(box.shape, self.info.dtype)
        area = Box(box.start[2:], box.stop[2:])
        for whole in area.tiles(self.grain[2:]):
            tile = _tile(self.settings, whole.clip(self.settings.shape[1:]))
            part, draw = whole & area, getattr(tile, self.layer)
            for plane, z in zip(result[0], range(box.start[1], box.stop[1]), strict=True):
                plane[part.slices_in(area)] = draw(z)[part.slices_in(tile.box)]
        return result


class _Scene:
    """What all the tiles of one nerve share."""

    def __init__(self, settings: NerveSettings) -> None:
        rng = np.random.default_rng([settings.seed, 2])
        self.course = Course(settings)
        self.spots = place_spots(self.course)
        self.texture = marks.fibre_texture(rng, _TEXTURE_PX, settings.fibre_width_px, 30, 2)
        self.texture_shifts = rng.uniform(0, _TEXTURE_PX, (1009, 2)).astype(np.float32)
        self.shadows = marks.stripe_shadows(rng, 8192, 6)


class _Tile:
    """Draws any plane of one (y, x) region, with a halo for the blur."""

    def __init__(self, settings: NerveSettings, region: Box) -> None:
        self.settings, self.scene = settings, _scene(settings)
        shape = [round_up(n, _COARSE_PX) for n in region.shape]
        self.box = box = Box.at(region.start, shape).grow((_HALO_PX, _HALO_PX))
        y, x = (
            np.arange(a, b, _COARSE_PX) + (_COARSE_PX - 1) / 2
            for a, b in zip(box.start, box.stop, strict=True)
        )
        self.y, self.x = y[:, None], x
        self.plan, self.across = self.scene.course.project(self.y, self.x)
        self.fibre_x, self.fibre_y = (
            self._enlarge(values - values.mean() // _TEXTURE_PX * _TEXTURE_PX)
            for values in (self.plan, self.across)
        )
        slope = (self.y / settings.shape[1] + self.x / settings.shape[2] - 1) / 2
        self.light = self._enlarge(settings.rim_photons * np.exp(settings.bias * slope))
        spots = self.scene.spots
        reach = marks.spot_reach(1) * (
            np.maximum(spots["long_px"], spots["short_px"])
            + spots["drift_px"] * spots["radius_planes"]
        )
        for axis, start, stop in zip("yx", box.start, box.stop, strict=True):
            near = (spots[axis] + reach >= start) & (spots[axis] - reach <= stop)
            spots, reach = spots[near], reach[near]
        self.spots = spots

    def image(self, z: int) -> np.ndarray:
        settings, scene = self.settings, self.scene
        brightness, tissue = self._brightness(z)
        plane = self._enlarge(brightness)
        if tissue.any():
            contrast = self._enlarge(settings.fibre_contrast * tissue)
            plane *= cv2.exp(self._fibres(z) * contrast)
        for spot, window, distances in _sections(self.spots, z, self.box, halo=True):
            peak = spot["contrast"] * max(spot["brightness"], _DIMMEST_TISSUE)
            plane[window] += peak * marks.spot_profile(distances, spot["sharpness"])
        if settings.blur_px:
            plane = cv2.GaussianBlur(plane, (0, 0), settings.blur_px)
        rows = np.arange(self.box.start[0], self.box.stop[0]) + 977 * (z // 8)
        plane *= (
            self.light * (1 - settings.stripes * scene.shadows.take(rows, mode="wrap"))[:, None]
        )
        rng = np.random.default_rng([settings.seed, 3, z, *(a + _HALO_PX for a in self.box.start)])
        rim_counts = _RIM_COUNTS[settings.bits]
        counts = marks.expose(rng, plane, _READ_NOISE_PHOTONS) * (rim_counts / settings.rim_photons)
        counts += 0.1 * rim_counts
        return counts.clip(0, 2**settings.bits - 1, out=counts)

    def labels(self, z: int) -> np.ndarray:
        plane = np.zeros(self.box.shape, np.uint32)
        blebs = self.spots[self.spots["label"] > 0]
        for spot, window, distances in _sections(blebs, z, self.box, halo=False):
            plane[window][distances <= 1] = spot["label"]
        return plane

    def tissue(self, z: int) -> np.ndarray:
        return self._enlarge(self._brightness(z)[1]) > 0.5

    def _brightness(self, z: int) -> tuple[np.ndarray, np.ndarray]:
        course = self.scene.course
        return course.brightness(z * course.plane_px, self.y, self.x, self.plan, self.across)

    def _fibres(self, z: int) -> np.ndarray:
        """Fade from one view of the texture to the next, so that fibres last a few planes."""
        slab, phase = divmod(z / _TEXTURE_PLANES, 1)
        shifts = self.scene.texture_shifts.take([int(slab), int(slab) + 1], axis=0, mode="wrap")
        first, second = (
            marks.look_up(self.scene.texture, self.fibre_y + dy, self.fibre_x + dx)
            for dy, dx in shifts
        )
        turn = phase * math.pi / 2
        return cv2.addWeighted(first, math.cos(turn), second, math.sin(turn), 0)

    def _enlarge(self, coarse: np.ndarray) -> np.ndarray:
        return cv2.resize(coarse.astype(np.float32), self.box.shape[::-1])


_scene = lru_cache(maxsize=2)(_Scene)
_tile = lru_cache(maxsize=16)(_Tile)


def _sections(
    spots: np.ndarray, z: int, box: Box, *, halo: bool
) -> Iterator[tuple[np.void, tuple[slice, slice], np.ndarray]]:
    """Cut the spots at a plane, out to their outline or as far as their `halo` shows."""
    heights = (z - spots["z"]) / spots["radius_planes"]
    near = np.abs(heights) <= marks.spot_reach(1)
    for spot, height in zip(spots[near], heights[near], strict=True):
        left = (marks.spot_reach(spot["sharpness"]) ** 2 if halo else 1) - height**2
        if left >= 0:
            drift, angle = spot["drift_px"] * (z - spot["z"]), spot["angle"]
            y = spot["y"] + drift * math.sin(angle) - box.start[0]
            x = spot["x"] + drift * math.cos(angle) - box.start[1]
            radii = spot["long_px"], spot["short_px"]
            window, distances = marks.spot_distances(box.shape, (y, x), radii, angle, left**0.5)
            yield spot, window, distances + height**2


def _count_voxels(bleb: np.void) -> int:
    centre = int(bleb["y"]), int(bleb["x"])
    box = Box.at(centre, (1, 1)).grow([math.ceil(bleb["long_px"]) + 1] * 2)
    planes = range(
        int(bleb["z"] - bleb["radius_planes"]), int(bleb["z"] + bleb["radius_planes"]) + 1
    )
    return sum(
        int((distances <= 1).sum())
        for z in planes
        for _, _, distances in _sections(np.array([bleb]), z, box, halo=False)
    )
