"""Plain tubes with noise, whose length and volume follow from geometry."""

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

RADIUS_UM = 40
VOXEL_UM = (6, 3, 3)
SHARE = np.linspace(0, 1, 1500)


def course(name):
    """A centre line, as (z, y, x) in micrometres, and the extent of a volume round it."""
    flat, turn = 0 * SHARE, np.pi * SHARE
    z, y, x = {
        "straight": (flat, flat, 600 * SHARE),
        "diagonal": (flat, 350 * SHARE, 400 * SHARE),
        "s": (flat, 70 * np.sin(2 * turn), 600 * SHARE),
        "half-circle": (flat, 170 * np.sin(turn), -170 * np.cos(turn)),
        "oblique": (250 * SHARE, 60 * SHARE, 450 * SHARE),
        "upright": (500 * SHARE, 25 * np.sin(turn), flat),
    }[name]
    line = np.column_stack([z, y, x])
    line += 64 - line.min(axis=0)
    return line, line.max(axis=0) + 64


def length_um(line):
    return np.linalg.norm(np.diff(line, axis=0), axis=1).sum()


def tube(name, voxel_um=VOXEL_UM, radius_um=RADIUS_UM, core=1.0, noise=0.05, seed=0, blur_um=0):
    """Give the image, each voxel's distance along the line, and its share of the radius."""
    line, extent = course(name)
    shape = np.ceil(extent / voxel_um).astype(int)
    points = (np.moveaxis(np.indices(shape), 0, -1) + 0.5) * voxel_um
    away, nearest = cKDTree(line, leafsize=64).query(points, distance_upper_bound=1.5 * radius_um)
    along = np.append(0, np.linalg.norm(np.diff(line, axis=0), axis=1).cumsum())
    radial = np.where((nearest > 0) & (nearest < len(line) - 1), away / radius_um, np.inf)
    brightness = np.select([radial < 0.75, radial <= 1], [core, 1.0], 0.0)
    brightness = ndimage.gaussian_filter(brightness, np.divide(blur_um, voxel_um))
    brightness += np.random.default_rng(seed).normal(0, noise, shape)
    image = (2000 + 1000 * brightness).clip(0).astype(np.uint16)
    return image, along[nearest.clip(max=len(line) - 1)], radial


def plant_spots(along_um, radial, chance, seed):
    """Single voxels of a tube that do not touch. `chance` is a function of the distance along."""
    spots = np.zeros(radial.shape, bool)
    spots[::2, ::2, ::2] = True
    lucky = np.random.default_rng(seed).random(radial.shape) < chance(along_um)
    return spots & lucky & (radial < 0.9)
