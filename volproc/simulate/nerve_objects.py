"""The blebs and decoys of a simulated nerve, each a soft ellipsoid in one table."""

import math

import numpy as np

from volproc.simulate.nerve_course import RETINA_FROM, Course

SPOT = np.dtype(
    [("label", "u4")]
    + [
        (name, "f8")
        for name in (
            *("z", "y", "x", "radius_planes", "long_px", "short_px", "angle", "drift_px"),
            *("sharpness", "contrast", "brightness", "along_px"),
        )
    ]
)
"""Blebs have labels. `brightness` is the tissue's, and `drift_px` is per plane, along `angle`."""

_MIN_RADIUS_PLANES = 4.2
"""The smallest bleb then meets the default rules on its true outline."""
_GAP_PX = 5

Range = tuple[float, float]
_DECOYS: dict[str, tuple[float, dict[str, Range]]] = {  # per million voxels, and their sizes
    "drifting segment": (
        1.0,
        {"radius_planes": (3, 6), "long_px": (16, 28), "short_px": (2, 3), "drift_px": (17, 24)},
    ),
    "fibre": (6.0, {"radius_planes": (1, 2.5), "long_px": (25, 70), "short_px": (0.9, 1.6)}),
    "thin spot": (0.8, {"radius_planes": (0.6, 1.0), "long_px": (4, 8), "short_px": (3, 6)}),
    "speckle": (15.0, {"radius_planes": (0.6, 1.5), "long_px": (0.8, 1.6), "short_px": (0.8, 1.4)}),
}


def place_spots(course: Course) -> np.ndarray:
    """Give every `SPOT` of a nerve. The decoys do not depend on the blebs."""
    settings = course.settings
    bleb_rng, lump_rng, rng = np.random.default_rng([settings.seed, 1]).spawn(3)
    lumps = _lumps(lump_rng, course)
    blebs = _blebs(bleb_rng, course, lumps)
    axons = blebs.copy()  # a bleb is a swelling of one
    axons["label"], axons["sharpness"], axons["radius_planes"], axons["short_px"] = 0, 1, 1.5, 1.2
    axons["long_px"] *= 3
    axons["contrast"] *= bleb_rng.uniform(0, 0.3, len(axons))
    spots = [blebs, axons, lumps]
    for per_mvox, ranges in _DECOYS.values():
        decoys = _scatter(rng, course, per_mvox * settings.decoys)
        for name, limits in {**ranges, "sharpness": (1, 2), "contrast": (0.6, 2.5)}.items():
            decoys[name] = rng.uniform(*limits, len(decoys))
        spots.append(decoys)
    return np.concatenate(spots)


def _scatter(rng: np.random.Generator, course: Course, per_mvox: float) -> np.ndarray:
    """Spots at random places in the tissue, along its fibres, still without a size."""
    settings = course.settings
    count = rng.poisson(per_mvox * math.prod(settings.shape) / 1e6)
    z, y, x = (rng.random((count, 3)) * settings.shape - 0.5).T
    plan, across = course.project(y, x)
    spots = np.zeros(count, SPOT)
    spots["z"], spots["y"], spots["x"] = z, y, x
    spots["angle"] = course.angle(plan) + rng.normal(0, 0.15, count)
    spots["along_px"] = course.lift(plan, z * course.plane_px)[0]
    spots["brightness"], tissue = course.brightness(z * course.plane_px, y, x, plan, across)
    out_px = np.linalg.norm(np.column_stack([z * course.plane_px, y, x]) - course.eye_px, axis=1)
    spots["along_px"][out_px < settings.eye_radius_px] = np.nan
    return spots[(tissue > 0.5) & (out_px >= RETINA_FROM * settings.eye_radius_px)]


def _lumps(rng: np.random.Generator, course: Course) -> np.ndarray:
    lumps = _scatter(rng, course, course.settings.lumps_per_mvox)
    lumps["contrast"] = rng.uniform(0.5, 1.3, len(lumps))
    lobes = lumps.repeat(4)
    count = len(lobes)
    lobes["y"] += rng.uniform(-11, 11, count)
    lobes["x"] += rng.uniform(-11, 11, count)
    lobes["long_px"], lobes["short_px"] = rng.uniform(22, 32, count), rng.uniform(17, 23, count)
    lobes["radius_planes"], lobes["sharpness"] = rng.uniform(4, 7, count), 1.5
    lobes["angle"] = rng.uniform(0, np.pi, count)
    return lobes


def _blebs(rng: np.random.Generator, course: Course, lumps: np.ndarray) -> np.ndarray:
    settings = course.settings
    densest = max(settings.density_ends)
    blebs = _scatter(rng, course, settings.blebs_per_mvox * densest)
    density = np.interp(
        np.nan_to_num(blebs["along_px"]), (0, course.length_px), settings.density_ends
    )
    blebs = blebs[rng.random(len(blebs)) * densest < density]
    count = len(blebs)
    smallest, largest = settings.bleb_diameter_px
    radius = smallest / 2 * (largest / smallest) ** (rng.random(count) ** 1.6)
    elongation = rng.uniform(*settings.bleb_elongation, count)
    blebs["short_px"] = radius
    blebs["long_px"] = np.minimum(radius * elongation, np.maximum(0.6 * largest, radius))
    blebs["radius_planes"] = np.maximum(radius / course.plane_px, _MIN_RADIUS_PLANES)
    blebs["sharpness"] = rng.uniform(1.3, 3.5, count)
    faintest, brightest = np.log(settings.bleb_contrast)
    blebs["contrast"] = np.exp(rng.uniform(faintest, brightest, count))
    centres, extents = _bounds(blebs)
    whole = (centres >= extents - 0.5) & (centres <= np.array(settings.shape) - 0.5 - extents)
    blebs = blebs[whole.all(axis=1)]
    blebs = blebs[_apart(np.concatenate([lumps, blebs]))[len(lumps) :]]
    blebs.sort(order=["z", "y", "x"])
    blebs["label"] = np.arange(1, len(blebs) + 1)
    return blebs


def _bounds(spots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centres = np.column_stack([spots[axis] for axis in "zyx"])
    return centres, np.column_stack([spots["radius_planes"], spots["long_px"], spots["long_px"]])


def _apart(spots: np.ndarray) -> np.ndarray:
    """Mark the spots that keep clear of all before them, so that the count is not in doubt."""
    from scipy.spatial import cKDTree

    clear = np.ones(len(spots), bool)
    if len(spots):
        centres, extents = _bounds(spots)
        extents = 1.15 * extents + _GAP_PX / 2
        pairs = cKDTree(centres / extents.max(axis=0)).query_pairs(2, output_type="ndarray")
        first, second = pairs.T
        gaps = (centres[first] - centres[second]) / (extents[first] + extents[second])
        clear[second[np.linalg.norm(gaps, axis=1) < 1]] = False
    return clear
