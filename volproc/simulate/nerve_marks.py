"""What simulated tissue is drawn with: spots, fibre texture, stripes and camera noise."""

import math

import cv2
import numpy as np

_NEGLIGIBLE_HALVINGS = 10


def spot_distances(
    shape: tuple[int, ...],
    centre: tuple[float, float],
    radii_px: tuple[float, float],
    angle: float,
    reach: float,
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Give the window round an ellipse in a plane, out to `reach` radii, and squared distances.

    The radii are along and across `angle`. The distance is 1 on the ellipse.

    >>> spot_distances((5, 5), (2, 2), (2, 1), 0, 1)[1][1].tolist()
    [1.0, 0.25, 0.0, 0.25, 1.0]
    """
    (along, across), sin, cos = radii_px, math.sin(angle), math.cos(angle)
    extents = math.hypot(along * sin, across * cos), math.hypot(along * cos, across * sin)
    rows, columns = (
        slice(min(max(math.ceil(c - reach * e), 0), n), min(max(int(c + reach * e + 1), 0), n))
        for c, e, n in zip(centre, extents, shape, strict=True)
    )
    y = np.arange(rows.start, rows.stop)[:, None] - centre[0]
    x = np.arange(columns.start, columns.stop) - centre[1]
    return (rows, columns), ((x * cos + y * sin) / along) ** 2 + ((y * cos - x * sin) / across) ** 2


def spot_reach(sharpness: float) -> float:
    """How many radii from its centre a spot can still be seen."""
    return float(_NEGLIGIBLE_HALVINGS ** (0.5 / sharpness))


def spot_profile(distances: np.ndarray, sharpness: float) -> np.ndarray:
    """Fall to a half at distance 1: as a Gaussian at sharpness 1, and more like a step above."""
    return np.exp2(-(np.minimum(distances, 2 * spot_reach(sharpness) ** 2) ** sharpness))


def smooth_noise(
    rng: np.random.Generator, shape: tuple[int, int], sigmas_px: tuple[float, float]
) -> np.ndarray:
    """Periodic Gaussian noise of unit variance, smoothed by (y, x) sigmas."""
    noise = rng.standard_normal(shape, np.float32)
    along_y, along_x = (
        np.exp(-2 * (np.pi * sigma * frequencies) ** 2).astype(np.float32)
        for sigma, frequencies in zip(
            sigmas_px, (np.fft.fftfreq(shape[0]), np.fft.rfftfreq(shape[1])), strict=True
        )
    )
    spectrum = np.fft.rfft2(noise) * (along_y[:, None] * along_x + np.float32(1e-9))
    spectrum[0, 0] = 0
    smooth = np.fft.irfft2(spectrum, shape)
    return smooth / smooth.std()


def fibre_texture(
    rng: np.random.Generator, size_px: int, width_px: float, length_px: float, wave_px: float
) -> np.ndarray:
    """A periodic square of wavy fibres in bundles, running along x, with unit variance."""
    shape = (size_px, size_px)
    fibres = smooth_noise(rng, shape, (width_px / 2.35, length_px / 2.35))
    bundles = smooth_noise(rng, shape, (width_px * 1.6, length_px))
    y, x = np.indices(shape, np.float32)
    waves = np.float32(wave_px) * smooth_noise(rng, shape, (16, 14))
    return look_up(0.9 * fibres + 0.44 * bundles, y + waves, x)


def look_up(texture: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Sample a periodic texture at float32 positions."""
    return cv2.remap(texture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)


def stripe_shadows(rng: np.random.Generator, count: int, width_px: float) -> np.ndarray:
    """The depth, from 0 to 1, of a light sheet's shadows on each of `count` lines."""
    return np.clip(0.3 + 0.35 * smooth_noise(rng, (1, count), (0, width_px / 2.35))[0], 0, 1)


def expose(rng: np.random.Generator, photons: np.ndarray, read_noise: float) -> np.ndarray:
    """Add shot noise and read noise, as one Gaussian, to float32 photon counts."""
    noise = rng.standard_normal(photons.shape, np.float32)
    noise *= np.sqrt(photons + np.float32(read_noise**2))
    return noise + photons
