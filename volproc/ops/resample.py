"""Shows a network a volume at the pixel size that it was trained at, and maps its mask back."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from volproc.grid import Box, Shape, nearest_indices
from volproc.io.fingerprint import digest
from volproc.io.image import Channel, Image
from volproc.kernels.runs import Raster, Runs
from volproc.ops.foreground import Foreground, Found


def _taps(part: slice, new: int, old: int) -> tuple[np.ndarray, np.ndarray]:
    """A triangle filter's source indices and weights, (taps, pixels), for part of a new axis."""
    radius = max(old / new, 1.0)
    centres = (np.arange(part.start, part.stop) + 0.5) * old / new - 0.5
    indices = np.floor(centres - radius).astype(int) + 1 + np.arange(math.ceil(2 * radius))[:, None]
    weights = np.maximum(1 - np.abs(indices - centres) / radius, 0)
    return indices.clip(0, old - 1), (weights / sum(weights)).astype(np.float32)


class Resampled(Image):
    """A channel whose planes are stretched to `plane_shape`. Any box gives the same values."""

    def __init__(self, channel: Channel, plane_shape: Shape) -> None:
        self._channel, self.name = channel, channel.image.name
        shape = (*channel.shape[:2], *plane_shape)
        self.info = replace(channel.image.info, shape=shape, dtype=np.dtype("f4"), channels=1)
        self.grain = (*channel.image.grain[:2], 1, 1)

    def fingerprint(self) -> str:
        return digest(self._channel.image.fingerprint(), self._channel.index, self.info.shape)

    def read(self, box: Box, channel: int) -> np.ndarray:
        (rows, row_weights), (columns, column_weights) = (
            _taps(box.slices[axis], self.info.shape[axis], self._channel.shape[axis])
            for axis in (2, 3)
        )
        top, left = int(rows.min()), int(columns.min())
        stop = (*box.stop[:2], int(rows.max()) + 1, int(columns.max()) + 1)
        source = self._channel.read(Box((*box.start[:2], top, left), stop))
        result = np.empty(box.shape, np.float32)
        for plane in np.ndindex(*box.shape[:2]):
            tall = sum(
                source[plane][i - top] * w[:, None] for i, w in zip(rows, row_weights, strict=True)
            )
            result[plane] = sum(
                np.take(tall, i - left, axis=1) * w
                for i, w in zip(columns, column_weights, strict=True)
            )
        return result


def rescaled_box(box: Box, shape: Shape, onto: Shape) -> Box:
    """The box of a volume of shape `onto` that covers `box` of a volume of `shape`."""
    return Box(
        tuple(a * new // old for a, old, new in zip(box.start, shape, onto, strict=True)),
        tuple(-(-b * new // old) for b, old, new in zip(box.stop, shape, onto, strict=True)),
    )


@dataclass(frozen=True)
class OnGrid:
    """A foreground at its nearest voxels to those of a volume of `shape`."""

    inner: Foreground
    shape: Shape

    def find(self, box: Box) -> Found:
        source = rescaled_box(box, self.shape, self.inner.shape)
        mask = self.inner.find(source).runs.paint(source, bool)
        rows, columns = (
            nearest_indices(np.r_[box.slices[axis]], self.shape[axis], self.inner.shape[axis])
            - source.start[axis]
            for axis in (2, 3)
        )
        lines = mask[:, :, rows].reshape(-1, mask.shape[3])
        occupied = np.flatnonzero(lines.any(axis=1))
        return Found(Runs.of_rows(lines[occupied][:, columns], occupied, box, Raster(self.shape)))
