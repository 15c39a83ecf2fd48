"""Prepares frames for the time-lapse network: binning, and each frame's own intensity scale."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import cv2
import numpy as np
from msgspec import Meta

QUANTILES = 1024
_MAX_SAMPLES = 2**17

Normalisation = Literal["compress", "equalise"]


def sample_step(shape: tuple[int, ...]) -> int:
    """The step along y and x between the pixels that stand for a frame's histogram."""
    return math.ceil(math.sqrt(shape[-2] * shape[-1] / _MAX_SAMPLES))


def quantiles_of(samples: np.ndarray) -> np.ndarray:
    """Summarise the finite values as `QUANTILES` evenly spaced order statistics."""
    ordered = np.sort(samples[np.isfinite(samples)].astype(np.float32))
    if not len(ordered):
        return np.zeros(QUANTILES, np.float32)
    return ordered[(2 * np.arange(QUANTILES) + 1) * len(ordered) // (2 * QUANTILES)]


def bin_frame(frame: np.ndarray, bin_px: int) -> np.ndarray:
    """Average squares of pixels, as float32. The last row and column are repeated to fill one.

    >>> bin_frame(np.array([[1, 3, 8]]), 2).tolist()
    [[2.0, 8.0]]
    """
    values = frame.astype(np.float32, copy=False)
    if bin_px == 1:
        return values
    rows, columns = (-n % bin_px for n in frame.shape)
    if rows or columns:
        values = np.pad(values, [(0, rows), (0, columns)], "edge")
    return cv2.resize(values, None, fx=1 / bin_px, fy=1 / bin_px, interpolation=cv2.INTER_AREA)


def unbin_frame(binned: np.ndarray, bin_px: int) -> np.ndarray:
    """Interpolate linearly back to the frame's own pixels."""
    return binned if bin_px == 1 else cv2.resize(binned, None, fx=bin_px, fy=bin_px)


@dataclass(frozen=True)
class Preprocessing:
    """What a model's frames go through. Neither kind depends on gain or offset."""

    normalisation: Normalisation = "compress"
    """"equalise" flattens the histogram. "compress" is linear near the frame's dark level and
    logarithmic above its mean, so that dim cells show and bright ones keep their contrast."""
    bin_px: Annotated[int, Meta(ge=1, le=16)] = 1

    def apply(self, piece: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
        """Bin and normalise a piece of the frame that has these `quantiles`."""
        dark = quantiles[QUANTILES // 20]
        if piece.dtype.kind == "f":
            piece = np.where(np.isfinite(piece), piece, dark)
        values = bin_frame(piece, self.bin_px)
        if self.normalisation == "equalise":
            levels, counts = np.unique(quantiles, return_counts=True)
            ranks = (np.cumsum(counts) - counts / 2) / QUANTILES
            return np.interp(values, levels, (ranks - 0.5) * math.sqrt(12)).astype(np.float32)
        values = values - dark
        values /= np.maximum(quantiles - dark, 0).mean() or 1
        return np.arcsinh(values, out=values)

    def apply_whole(self, frame: np.ndarray) -> np.ndarray:
        step = sample_step(frame.shape)
        return self.apply(frame, quantiles_of(frame[::step, ::step]))
