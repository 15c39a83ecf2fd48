"""From planes as they were annotated to training and validation data that share no tissue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np
from scipy import ndimage

from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.annotations import AnnotatedPlane
from volproc.io.image import VoxelSize
from volproc.kernels.outlines import CROSS
from volproc.training.blebs_crops import Plane

Shrink = Literal["auto", "always", "never"]

_SAME_SCALE = 1.15
_MAX_SCALE = 8
_RING_PX = 4
_LOOSE_SET, _LOOSE_OUTLINE = 0.6, 0.3
"""Outlines are loose if the core fills less than this of the median one, or of a single one."""
_GAP_PX = 16
_MAX_VALIDATION_PX = 8_000_000
_VALIDATION_TILE_PX = (512, 512)


def common_scale(planes: Sequence[AnnotatedPlane]) -> tuple[list[AnnotatedPlane], VoxelSize]:
    """Give the median voxel size, and the planes resampled to it where they clearly differ."""
    known = [[p.voxel_size_um[axis] for p in planes] for axis in range(3)]
    z, y, x = (
        sizes[len(sizes) // 2] if (sizes := sorted(filter(None, stated))) else None
        for stated in known
    )
    resampled = []
    for plane in planes:
        _, own_y, own_x = plane.voxel_size_um
        fy, fx = (own_y / y, own_x / x) if own_y and own_x and y and x else (1, 1)
        ratio = max(fy, fx, 1 / fy, 1 / fx)
        if ratio > _MAX_SCALE:
            raise VolprocError(
                f"{plane.name} has pixels of {own_x:g} µm, and the other planes of about {x:g} µm. "
                "Correct its calibration, or leave it out."
            )
        if ratio > _SAME_SCALE:
            method = cv2.INTER_AREA if fx < 1 else cv2.INTER_LINEAR
            pixels = cv2.resize(plane.pixels.astype("f4"), None, fx=fx, fy=fy, interpolation=method)
            labels = cv2.resize(
                plane.labels, pixels.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT
            )
            plane = replace(plane, pixels=pixels, labels=labels)
        resampled.append(plane)
    return resampled, (z, y, x)


def shrink_to_cores(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Mark the bright spot in each outline, out to half its height above the surroundings."""
    cores = np.zeros(labels.shape, bool)
    for label, slices in enumerate(ndimage.find_objects(labels), 1):
        if slices is None:
            continue
        window = tuple(slice(max(s.start - _RING_PX, 0), s.stop + _RING_PX) for s in slices)
        inside = labels[window] == label
        around = labels[window] == 0
        cores[window] |= _core(image[window], inside, around)
    return cores


def _core(image: np.ndarray, inside: np.ndarray, around: np.ndarray) -> np.ndarray:
    if not around.any():
        return inside
    depth_px = cv2.distanceTransform(np.pad(inside, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    heights = image - np.median(image[around])
    # A fibre that crosses the outline is thinner than the bleb, and seldom in its middle.
    broad = cv2.GaussianBlur(heights, (0, 0), max(float(depth_px.max()) / 5, 1.0))
    peak = np.unravel_index(np.argmax(broad * np.sqrt(depth_px)), image.shape)
    smooth = cv2.GaussianBlur(heights, (0, 0), 0.8)
    top = cv2.blur(smooth, (3, 3))[peak]
    if top <= 0 or not inside[peak]:
        return inside
    bright = (inside & (smooth >= min(top / 2, smooth[peak]))).view(np.uint8)
    opened = cv2.morphologyEx(bright, cv2.MORPH_OPEN, CROSS)
    pieces = cv2.connectedComponents(opened if opened[peak] else bright)[1]
    return ndimage.binary_fill_holes(pieces == pieces[peak]) & inside


def bleb_masks(planes: Sequence[AnnotatedPlane], shrink: Shrink) -> tuple[list[np.ndarray], int]:
    """Give the masks to learn, in which no two objects touch, and how many outlines were shrunk."""
    cores, shares = [], []
    for plane in planes:
        cores.append(shrink_to_cores(plane.intensity.standardise(plane.pixels), plane.labels))
        drawn_px = np.bincount(plane.labels.ravel())
        with np.errstate(invalid="ignore"):  # NaN for ids that are not in use
            shares.append(
                (np.bincount(plane.labels[cores[-1]], minlength=len(drawn_px)) / drawn_px)[1:]
            )
    loose = np.nanmedian(np.concatenate(shares)) < _LOOSE_SET
    limit = {"never": 0, "always": 1, "auto": 1 if loose else _LOOSE_OUTLINE}[shrink]
    masks = []
    for plane, core, share in zip(planes, cores, shares, strict=True):
        labels = plane.labels * (core | ~np.append(False, share < limit)[plane.labels])
        masks.append((labels > 0) & (ndimage.maximum_filter(labels, 3) == labels))
    return masks, int((np.concatenate(shares) < limit).sum())


@dataclass(frozen=True)
class Split:
    training: list[Plane]
    validation: list[tuple[Plane, Box]]
    description: str


def split(
    planes: Sequence[AnnotatedPlane], masks: Sequence[np.ndarray], share: float, seed: int
) -> Split:
    """Hold out whole animals or volumes, or else the same strip of every plane of the only one.

    Neighbouring planes show the same blebs, so a volume is never split by plane.
    """
    rng = np.random.default_rng([seed, 2])
    images = (plane.intensity.standardise(plane.pixels) for plane in planes)
    centres = [cv2.connectedComponentsWithStats(m.view(np.uint8))[3][1:, ::-1] for m in masks]
    objects: Counter[str] = Counter()
    for plane, found in zip(planes, centres, strict=True):
        objects[plane.group] += len(found)
    training: list[Plane] = []
    validation: list[Plane] = []
    if held := _held_out_groups(+objects, share, rng):
        description = f"{len(held)} of the {len(objects)} images, volumes or animals"
        for plane, image, mask in zip(planes, images, masks, strict=True):
            (validation if plane.group in held else training).append(Plane.of(image, mask))
    else:
        places = np.concatenate([c / m.shape for c, m in zip(centres, masks, strict=True)])
        axis = int(np.argmax(places.std(axis=0)))
        cut = float(np.quantile(places[:, axis], 1 - share, method="lower"))
        description = f"the {('lowest', 'rightmost')[axis]} {1 - cut:.0%} of every plane"
        for image, mask in zip(images, masks, strict=True):
            at = int(cut * image.shape[axis])
            cuts = [max(at - 2 * _GAP_PX, 0), max(at - _GAP_PX, 0)]
            parts = zip(np.split(image, cuts, axis), np.split(mask, cuts, axis), strict=True)
            for side, (pixels, marked) in zip((training, [], validation), parts, strict=True):
                if pixels.size:
                    side.append(Plane.of(pixels, marked))
    if not all(any(len(plane.blebs) for plane in side) for side in (training, validation)):
        raise VolprocError(
            f"The {objects.total()} outlined objects are too few, or too close together, to keep "
            "some apart for validation. Outline more, in other places or planes."
        )
    return Split(training, _regions(validation, rng), description)


def _held_out_groups(objects: Counter[str], share: float, rng: np.random.Generator) -> set[str]:
    """Choose groups, in a random order, that hold about `share` of the objects."""
    if len(objects) < 2:
        return set()
    held: set[str] = set()
    wanted, count = share * objects.total(), 0
    groups = list(objects)
    for index in rng.permutation(len(groups)):
        group = groups[index]
        if count < wanted and count + objects[group] <= min(2 * wanted, objects.total() - 1):
            held.add(group)
            count += objects[group]
    return held or {min(groups, key=objects.__getitem__)}


def _regions(planes: list[Plane], rng: np.random.Generator) -> list[tuple[Plane, Box]]:
    """Whole planes, or a sample of their tiles where they would take too long."""
    if sum(plane.image.size for plane in planes) <= _MAX_VALIDATION_PX:
        return [(plane, Box.of(plane.image.shape)) for plane in planes]
    tiles = [
        (plane, tile.clip(plane.image.shape))
        for plane in planes
        for tile in Box.of(plane.image.shape).tiles(_VALIDATION_TILE_PX)
    ]
    tiles = [tiles[index] for index in rng.permutation(len(tiles))]
    tiles.sort(key=lambda tile: bool(tile[0].distance_px[tile[1].slices].all()))  # objects first
    return tiles[: _MAX_VALIDATION_PX // Box.of(_VALIDATION_TILE_PX).size]
