"""Colour to grey by correlation (Nafchi et al. 2017), and the network's view of a stack."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from msgspec import Meta

from volproc.kernels.frames import bin_frame, unbin_frame

_LEVEL_SAMPLES = 4096
_DARK_FLOOR = 0.05  # keeps the logarithm from magnifying the noise of nearly black pixels


def correlation_weights(pixels: np.ndarray) -> tuple[float, ...]:
    """Weigh each channel by how well it follows a contrast map. The weights sum to 1.

    `pixels` is (count, channels), between 0 and 1. The method offers two contrast maps, the
    mean times the spread between channels or times its complement. We keep the one whose grey
    varies more.

    >>> ramp = np.linspace(0, 1, 50)
    >>> np.round(correlation_weights(np.stack([ramp, ramp, ramp], axis=1)), 3).tolist()
    [0.333, 0.333, 0.333]
    """
    channels = pixels.shape[1]
    if channels == 1:
        return (1.0,)
    pixels = pixels.astype(float)
    mean = pixels.mean(axis=1)
    spread = pixels.std(axis=1, ddof=1) * np.sqrt(channels)  # 1 for a pure primary
    candidates = [_weigh(pixels, mean * spread), _weigh(pixels, mean * (1 - spread))]
    return tuple(max(candidates, key=lambda weights: (pixels @ weights).std()).tolist())


def _weigh(pixels: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    centred, target = pixels - pixels.mean(axis=0), contrast - contrast.mean()
    norms = np.linalg.norm(centred, axis=0) * np.linalg.norm(target)
    correlation = target @ centred / np.maximum(norms, 1e-9)
    if np.ptp(correlation) < 1e-6:
        return np.full(len(correlation), 1 / len(correlation))
    share = np.abs(correlation) / np.abs(correlation).sum()
    rank = (correlation - correlation.min()) / np.ptp(correlation) - 0.5
    weights = np.abs(share + np.minimum(share, rank))
    return weights / weights.sum()


def relative_grey(
    channels: Sequence[np.ndarray], weights: Sequence[float], binning: int = 1
) -> np.ndarray:
    """Mix (z, y, x) channels, average `binning`² pixels, and divide by the background's level.

    That level is the stack's 90th percentile, so the lamp and the bit depth do not count, and
    a stack with no cell in it is not stretched until its noise looks like cells.
    """
    planes = zip(*channels, strict=True)
    grey = np.stack([bin_frame(_mix(colours, weights), binning) for colours in planes])
    sample = grey.ravel()[:: grey.size // _LEVEL_SAMPLES | 1]
    rank = len(sample) * 9 // 10
    grey /= max(np.partition(sample, rank)[rank], np.finfo(np.float32).eps)
    return grey


def _mix(planes: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    if len(planes) == 1 or planes[0].dtype not in (np.uint8, np.uint16):
        planes = [plane.astype(np.float32) for plane in planes]
    mixed, weight = planes[0], weights[0]
    for plane, own_weight in zip(planes[1:], weights[1:], strict=True):
        mixed, weight = cv2.addWeighted(mixed, weight, plane, own_weight, 0, dtype=cv2.CV_32F), 1
    return mixed


@dataclass(frozen=True)
class Preprocessing:
    """How pixels become the network's input. Training finds it, and the model keeps it."""

    grey_weights: tuple[float, ...]
    binning: Annotated[int, Meta(ge=1, le=16)] = 1
    mean: float = 0.0
    deviation: Annotated[float, Meta(gt=0)] = 1.0

    def __call__(self, channels: Sequence[np.ndarray]) -> np.ndarray:
        planes = relative_grey(channels, self.grey_weights, self.binning)
        # On a log scale, the stains of cells that lie over each other add up.
        np.maximum(planes, 0, out=planes)
        planes += _DARK_FLOOR
        np.log(planes, out=planes)
        planes -= self.mean
        planes /= self.deviation
        return planes

    def unbin(self, probabilities: np.ndarray, shape: Sequence[int]) -> Iterator[np.ndarray]:
        """Bring each plane of the network's output back to the pixels of the (z, y, x) stack."""
        for plane in probabilities:
            yield unbin_frame(plane, self.binning)[: shape[1], : shape[2]]
