"""Single planes with everything chosen at random, for training weights that transfer.

A plane is a fibrous nerve, mottled tissue with single bright axons, or a plain background. Blebs
are as faint as can still be told from that plane's clutter, or up to hundreds of times brighter.
"""

import math

import cv2
import numpy as np

from volproc.kernels.intensity import Intensity, intensity_of
from volproc.simulate import nerve_marks as marks

SIZE_PX = 192
_SHAPE = (SIZE_PX, SIZE_PX)
_Y, _X = np.indices(_SHAPE, np.float32) - SIZE_PX / 2
_KINDS = {"nerve": 0.52, "axons": 0.34, "plain": 0.14}
_MIN_PEAK_TO_CLUTTER = 10.5
_FAINTEST = {"nerve": (0.55, 0.8), "axons": (0.3, 3.3), "plain": (0.15, 0.8)}
"""A bleb's least peak: over the tissue's brightness there, and over the spread of intensities."""


def random_plane(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Give a standardised image and the mask of its blebs, each out to half its peak brightness.

    >>> image, blebs = random_plane(np.random.default_rng(0))
    >>> image.shape == blebs.shape == (SIZE_PX, SIZE_PX)
    True
    """
    kind = str(rng.choice(list(_KINDS), p=list(_KINDS.values())))
    plane = _Plane(rng, kind)
    {"nerve": plane.nerve, "axons": plane.axons, "plain": plane.plain}[kind]()
    plane.add_lumps()
    plane.add_stripes()
    # These planes are crowded. In most volumes, blebs are too rare to move the statistics.
    intensity = plane.intensity or intensity_of(plane.noisy(plane.image * plane.light))
    plane.add_glows(intensity.spread)
    if rng.random() < 0.93:
        plane.add_blebs(intensity.spread if plane.noise else 0)
    image = plane.photograph()
    if not plane.noise or rng.random() < 0.1:
        intensity = intensity_of(image)
    return intensity.standardise(image), plane.blebs


class _Plane:
    def __init__(self, rng: np.random.Generator, kind: str) -> None:
        self.rng, self.kind = rng, kind
        self.level = np.ones(_SHAPE, np.float32)
        """The tissue's smooth brightness."""
        self.image = self.level.copy()
        self.light = np.exp(rng.uniform(0, 0.3) * self.field(50))
        self.angles = np.zeros(_SHAPE, np.float32)
        self.free = np.ones(_SHAPE, bool)
        """Where a bleb may lie."""
        self.blebs = np.zeros(_SHAPE, bool)
        self.intensity: Intensity | None = None
        """Of the whole nerve, where the plane shows only a part of it."""
        self.noise = 0.0
        """At a brightness of 1."""
        self.grain = rng.standard_normal(_SHAPE, np.float32)
        if rng.random() < 0.3:  # resampled or deconvolved images have coarser noise
            self.grain = _blur(self.grain, rng.uniform(0.4, 0.9))
            self.grain /= self.grain.std() ** 0.5
        self.shot_share = rng.choice([0.0, 0.8, 0.97])

    def between(self, low: float, high: float, skew: float = 1.0) -> float:
        """Draw evenly on a logarithmic scale, or nearer to `low` with a skew above 1."""
        return float(low * (high / low) ** (self.rng.random() ** skew))

    def field(self, sigma_px: float) -> np.ndarray:
        """Smooth noise of about unit variance."""
        cells = math.ceil(SIZE_PX / (2.2 * sigma_px)) + 1
        coarse = self.rng.standard_normal((cells, cells), np.float32)
        return cv2.resize(coarse, _SHAPE, interpolation=cv2.INTER_CUBIC)

    def nerve(self) -> None:
        rng = self.rng
        angle = rng.uniform(0, np.pi) if rng.random() < 0.7 else rng.normal(0, 0.1)
        along = _X * math.cos(angle) + _Y * math.sin(angle)
        across = _Y * math.cos(angle) - _X * math.sin(angle)
        bend = rng.normal(0, 0.0012)
        across += bend * along**2
        self.angles = angle - np.arctan(2 * bend * along)
        tissue = np.ones(_SHAPE, np.float32)
        if rng.random() < 0.75:
            radius, core = self.between(25, 300), rng.uniform(0.12, 0.9)
            surface = across - rng.uniform(-30, radius) + rng.uniform(0, 3) * self.field(7)
            if radius < 90:
                surface = across - radius + rng.uniform(0, 2) * self.field(7)
            depth = radius - np.abs(surface + radius)
            tissue = np.clip(0.5 + depth / self.between(2, 14), 0, 1)
            rim = np.clip(1 - depth / radius, 0, 1) ** rng.uniform(2, 8)
            outside = rng.uniform(0.01, 0.1)
            self.level = outside + tissue * (core + (1 - core) * rim - outside)
            self.free = tissue > 0.5
            self.intensity = Intensity(0.33 + 0.67 * core, math.hypot(0.26 * (1 - core), 0.17))
        width = self.between(1.5, 4.5)
        texture = marks.fibre_texture(rng, SIZE_PX, width, self.between(12, 90), rng.uniform(0, 3))
        texture = self.between(0.07, 0.42, 0.7) * marks.look_up(texture, across, along)
        if rng.random() < 0.12:  # fibres seen end on, or too fine to see
            texture = rng.uniform(0, 0.15) * self.field(self.between(1, 2.5))
        texture += rng.uniform(0, 0.07) * self.field(self.between(2, 6))
        texture += rng.uniform(0, 0.15) * self.field(self.between(10, 25))
        self.image = self.level * np.exp(texture * tissue)
        self.noise = self.between(0.025, 0.24, 0.7)
        for _ in range(rng.poisson(self.between(2, 16))):  # single fibres, and their segments
            short = self.between(0.8, 3.0)
            long = max(short * 5.5, self.between(8, 80))
            self.add_decoy((long, short), self.between(0.3, 5), aligned=rng.random() < 0.8)
        if rng.random() < 0.5:
            self.add_axons(rng.poisson(5), self.between(0.4, 4), aligned=rng.random() < 0.7)
        self.add_speckles()
        self.image = _blur(self.image, rng.uniform(0.3, 1.1))

    def axons(self) -> None:
        rng = self.rng
        self.level = np.exp(rng.uniform(0.03, 0.25) * self.field(self.between(15, 70)))
        if rng.random() < 0.3:  # the edge of a tract or a vessel
            step = np.tanh(self.field(50) * self.between(2, 12))
            self.level *= 1 + rng.uniform(0.1, 0.6) * step
        mottle = self.between(0.01, 0.08)
        texture = mottle * (self.field(self.between(0.9, 2)) + 0.6 * self.field(self.between(3, 7)))
        self.image = self.level * np.exp(texture)
        self.noise = self.between(0.008, 0.08)
        for _ in range(rng.poisson(8)):  # dark holes
            short = self.between(1.5, 8)
            self.add_decoy((short * self.between(1, 3), short), -rng.uniform(0.05, 0.5), False)
        self.add_axons(rng.poisson(self.between(15, 70)), self.between(0.4, 5), aligned=False)
        self.add_speckles()

    def plain(self) -> None:
        rng = self.rng
        self.noise = self.between(0.004, 0.3) if rng.random() < 0.8 else 0.0
        if rng.random() < 0.6:
            self.light[:] = 1
        if rng.random() < 0.3:  # a block or a rod of even tissue
            self.free = np.abs(_Y + rng.normal(0, 0.3) * _X) < rng.uniform(25, 80)
            self.level = _blur(np.where(self.free, 1, rng.uniform(0, 0.5)), self.between(0.3, 3))
            self.image = self.level.copy()
        if rng.random() < 0.4:
            self.add_axons(rng.poisson(6), self.between(0.5, 20), aligned=False)
            self.add_speckles()

    def add_decoy(
        self, radii_px: tuple[float, float], contrast: float, aligned: bool = True
    ) -> None:
        y, x = self.rng.uniform(0, SIZE_PX - 1, 2)
        sharpness = self.between(1, 2.5, 2)
        window, distances = marks.spot_distances(
            _SHAPE, (y, x), radii_px, self.direction(y, x, aligned), marks.spot_reach(sharpness)
        )
        peak = contrast * self.level[int(y), int(x)]
        self.image[window] += peak * marks.spot_profile(distances, sharpness)

    def direction(self, y: float, x: float, aligned: bool) -> float:
        if aligned and self.kind == "nerve":
            return float(self.angles[int(y), int(x)] + self.rng.normal(0, 0.15))
        return self.rng.uniform(0, 2 * np.pi)

    def add_speckles(self) -> None:
        for _ in range(self.rng.poisson(self.between(1, 14))):
            short = self.between(0.5, 1.6)
            self.add_decoy((short * self.between(1, 2), short), self.between(0.4, 10), False)

    def add_axons(self, count: int, contrast: float, aligned: bool) -> None:
        """Winding, beaded threads that dip in and out of the plane, cross it, and form knots."""
        rng = self.rng
        layers = np.zeros((2, *_SHAPE), np.float32)
        start = rng.uniform(0, SIZE_PX - 1, 2)
        for _ in range(count):
            knot = rng.random() < 0.3
            start = start + rng.normal(0, 7, 2) if knot else rng.uniform(0, SIZE_PX - 1, 2)
            start = start.clip(0, SIZE_PX - 1)
            steps = int(self.between(20, 200) if aligned else self.between(1, 150, 1.3))
            turns = np.convolve(
                rng.normal(0, 0.03 if aligned else self.between(0.03, 0.2), steps), [1] * 3
            )
            angles = self.direction(start[0], start[1], aligned) + turns[:steps].cumsum()
            y, x = start[0] + np.sin(angles).cumsum(), start[1] + np.cos(angles).cumsum()
            beads = np.interp(np.arange(steps) / 5, np.arange(41), rng.normal(0, 0.45, 41))
            weights = np.exp(beads) * np.sin(np.pi * (np.arange(steps) + 0.5) / steps)
            weights *= contrast * self.between(0.15, 3) * max(1, 4 / steps)
            inside = (np.minimum(y, x) >= 0) & (np.maximum(y, x) < SIZE_PX)
            out_of_focus = int(steps > 30 and rng.random() < 0.25)
            pixels = y[inside].astype(int), x[inside].astype(int)
            np.add.at(layers[out_of_focus], pixels, weights[inside])
        sigma = rng.uniform(0.7, 1.2 if self.kind == "nerve" else 1.75)
        sharp = _blur(layers[0], sigma) + rng.uniform(0, 0.5) * _blur(layers[0], 2.5 * sigma)
        threads = 2.5 * sigma * (sharp + _blur(layers[1], sigma + rng.uniform(0.3, 1.2)))
        self.image += threads * self.level

    def add_lumps(self) -> None:
        """Masses that are larger than any bleb."""
        rng = self.rng
        for _ in range(rng.poisson(0.4)):
            centre = rng.uniform(0, SIZE_PX - 1, 2)
            lobes, sharpness = rng.integers(1, 6), rng.uniform(1, 2)
            peak = self.between(0.5, 6) / lobes * max(self.level[tuple(centre.astype(int))], 0.3)
            for _ in range(lobes):
                short = rng.uniform(21, 32) if lobes == 1 else rng.uniform(16, 24)
                y, x = centre + rng.uniform(-14, 14, 2)
                radii, reach = (short * rng.uniform(1.1, 1.7), short), marks.spot_reach(sharpness)
                window, distances = marks.spot_distances(_SHAPE, (y, x), radii, y + x, reach)
                self.image[window] += peak * marks.spot_profile(distances, sharpness)
                self.free[window] &= distances > 1.3

    def faintest(self, at: tuple[int, int], spread: float) -> float:
        contrast, spreads = _FAINTEST[self.kind]
        return max(contrast * self.level[at], spreads * spread / self.light[at])

    def add_glows(self, spread: float) -> None:
        """Soft patches too faint to be blebs: cell bodies, and whatever lies out of focus."""
        rng, fibrous = self.rng, self.kind == "nerve"
        for _ in range(0 if self.kind == "plain" else rng.poisson(self.between(2, 24, 0.6))):
            y, x = rng.uniform(0, SIZE_PX - 1, 2)
            short = self.between(2, 7 if fibrous else 14, 1.3)
            radii = short * self.between(1, 2.5 if fibrous else 2), short
            angle, at = self.direction(y, x, aligned=True), (int(y), int(x))
            window, distances = marks.spot_distances(_SHAPE, (y, x), radii, angle, 3)
            share, sharpness = (0.6, 1.0) if fibrous else (0.9, self.between(1, 2))
            peak = rng.uniform(0.2, share) * self.faintest(at, spread) * self.free[at]
            self.image[window] += peak * marks.spot_profile(distances, sharpness)

    def add_stripes(self) -> None:
        rng = self.rng
        if rng.random() < (0.1 if self.kind == "plain" else 0.45):
            shadows = marks.stripe_shadows(rng, SIZE_PX, self.between(2, 20))
            light = 1 - rng.uniform(0.05, 0.8) * shadows
            light /= light.mean()
            self.light = self.light * (light[:, None] if rng.random() < 0.6 else light)

    def add_blebs(self, spread: float) -> None:
        rng = self.rng
        lit = self.noisy(self.image * self.light)
        bands = {sigma: _blur(lit, sigma) - _blur(lit, 2 * sigma) for sigma in (1.8, 3.5)}
        brightest = self.between(4, 300 if self.kind == "plain" else 30, 1.5)
        for _ in range(rng.poisson(self.between(5, 30))):
            fibrous = self.kind == "nerve"
            short = self.between(2.1 if fibrous else 2.9, 16, 1.7)
            long = short * self.between(1, 2.6 if fibrous else 1.8, 1.0 if fibrous else 1.8)
            long = min(max(long, 8.4 / short), max(short, 21))
            y, x = rng.uniform(0, SIZE_PX - 1, 2)
            sharpness = self.between(1, 12 if self.kind == "plain" else 5, 1.6)
            angle = self.direction(y, x, rng.random() < 0.85)
            reach = max(marks.spot_reach(sharpness), 1 + 4 / short)
            window, distances = marks.spot_distances(_SHAPE, (y, x), (long, short), angle, reach)
            at = int(y), int(x)
            if not self.free[at] or self.blebs[window][distances < (1.15 + 3 / short) ** 2].any():
                continue
            near = tuple(slice(max(c - 24, 0), c + 24, 2) for c in at)
            clutter = 1.5 * np.median(np.abs(bands[1.8 if short < 4 else 3.5][near]))
            faintest = max(
                _MIN_PEAK_TO_CLUTTER * clutter / self.light[at],
                self.faintest(at, spread) * (0.65 if sharpness > 1.3 and fibrous else 1),
                0.7 * (self.image[window][distances <= 1].max() - self.level[at]),
            )
            if rng.random() < 0.4:  # few real blebs are true ellipses
                distances = distances * np.exp(0.2 * self.field(short)[window])
            peak = faintest * self.between(1, brightest, 1.8)
            self.image[window] += peak * marks.spot_profile(distances, sharpness)
            # The smallest are outlined a little wide, so that they survive the rules.
            self.blebs[window] |= distances <= max(1, 3.8 / short)
            if rng.random() < (0.6 if fibrous else 0.2):  # the axon that it swells from
                axon = (long * rng.uniform(2, 5), rng.uniform(0.9, 1.6))
                window, distances = marks.spot_distances(_SHAPE, (y, x), axon, angle, 3)
                self.image[window] += rng.uniform(0, 0.35) * peak * marks.spot_profile(distances, 1)

    def noisy(self, image: np.ndarray) -> np.ndarray:
        variance = (
            self.shot_share * np.maximum(image, 0) + (1 - self.shot_share) * self.level.mean()
        )
        return image + self.noise * np.sqrt(variance) * self.grain

    def photograph(self) -> np.ndarray:
        rng = self.rng
        image = self.noisy(self.image * self.light)
        if rng.random() < 0.15 and self.blebs.any():
            image = np.minimum(image, np.percentile(image[self.blebs], rng.uniform(85, 100)))
        if rng.random() < 0.3:  # few grey levels
            step = self.between(0.005, 0.04)
            image = np.maximum(np.round(image / step), 0) * step
        if rng.random() < 0.06:  # padding, as stitching leaves
            outside = -rng.uniform(30, 80) > _X
            image[outside], self.blebs[outside] = 0, False
        return image.astype(np.float32)


def _blur(image: np.ndarray, sigma_px: float) -> np.ndarray:
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (0, 0), sigma_px)
