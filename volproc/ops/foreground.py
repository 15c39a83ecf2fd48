"""The sources of the voxels to label."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from volproc.grid import Box, Shape, ceil_div
from volproc.io.image import Channel
from volproc.io.regions import Regions
from volproc.io.zarr_array import ZarrArray
from volproc.kernels.runs import Raster, Runs, covered, open_planes


@dataclass(frozen=True)
class Found:
    runs: Runs
    """Runs that touch are one object only if their values are equal."""
    pixels: np.ndarray | None = None
    """The intensities in the box, if finding the runs has read them."""


class Foreground(Protocol):
    @property
    def shape(self) -> Shape: ...

    def find(self, box: Box) -> Found: ...


@dataclass(frozen=True)
class Above:
    """The voxels of a channel that are above a threshold or, with `invert`, the others."""

    channel: Channel
    threshold: float
    invert: bool = False

    @property
    def shape(self) -> Shape:
        return self.channel.shape

    def find(self, box: Box) -> Found:
        pixels = self.channel.read(box)
        # A fractional threshold would turn integer pixels into floats.
        whole = pixels.dtype.kind in "iu" and math.isfinite(self.threshold)
        mask = pixels > (math.floor(self.threshold) if whole else self.threshold)
        return Found(Runs.of_array(~mask if self.invert else mask, box, Raster(self.shape)), pixels)


def packed_box(box: Box) -> Box:
    """Where a box of a mask lies in its array of bits, eight to a byte along x."""
    return box.coarsen((1, 1, 1, 8))


def packed_shape(shape: Shape) -> Shape:
    return (*shape[:3], ceil_div(shape[3], 8))


@dataclass(frozen=True)
class PackedMask:
    """A mask that was stored with `np.packbits` along x."""

    bits: ZarrArray
    shape: Shape

    def find(self, box: Box) -> Found:
        packed = self.bits.read(packed_box(box))
        rows = packed.reshape(-1, packed.shape[-1])
        occupied = np.flatnonzero(rows.any(axis=1))
        first = box.start[3] % 8
        mask = np.unpackbits(rows[occupied], axis=1)[:, first : first + box.shape[3]]
        return Found(Runs.of_rows(mask.view(bool), occupied, box, Raster(self.shape)))


@dataclass(frozen=True)
class Opened:
    """Each plane of a foreground, opened with the 3×3 cross."""

    inner: Foreground

    @property
    def shape(self) -> Shape:
        return self.inner.shape

    def find(self, box: Box) -> Found:
        grown = box.grow((0, 0, 2, 2)).clip(self.shape)
        found = self.inner.find(grown)
        pixels = None if found.pixels is None else found.pixels[box.slices_in(grown)]
        return Found(open_planes(found.runs).clip(box), pixels)


@dataclass(frozen=True)
class Within:
    """The part of a foreground that lies in any of the regions."""

    inner: Foreground
    regions: Regions

    @property
    def shape(self) -> Shape:
        return self.inner.shape

    def find(self, box: Box) -> Found:
        raster = Raster(self.shape)
        if not self.regions.touches(box):
            return Found(Runs(raster, *np.zeros((3, 0), np.int64)))
        found = self.inner.find(box)
        if not len(runs := found.runs):
            return found
        allowed = Runs.of_array(self.regions.read(box) > 0, box, raster)
        # Doubled keys leave a gap between runs that abut, so that they keep their own values.
        spaced = [(2 * part.start, 2 * part.stop - 1) for part in (runs, allowed)]
        both = covered(raster, spaced, 2)
        start, stop = both.start // 2, (both.stop + 1) // 2
        value = runs.value[np.searchsorted(runs.start, start, "right") - 1]
        return Found(Runs(raster, start, stop, value), found.pixels)
