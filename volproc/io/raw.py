"""Regions of uncompressed arrays inside files."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volproc.grid import Shape
from volproc.io.series import Region, cells, damaged

TRUNCATED = "the file ends partway through its pixel data"
# Address space is mapped a slab at a time, so that a thin column of a huge file stays cheap.
_MAX_MAPPED_BYTES = 2**25


def c_strides(shape: Shape, item_bytes: int) -> Shape:
    return tuple(item_bytes * math.prod(shape[i + 1 :]) for i in range(len(shape)))


def _within(array: np.ndarray, index: tuple) -> np.ndarray:
    """A view, even of a single element."""
    view: tuple = (*index, ...)
    return array[view]


@dataclass(frozen=True)
class RawArray:
    """Where an array lies in a file. Strides are in bytes, and may be negative."""

    path: Path
    offset: int
    dtype: np.dtype
    strides: Shape

    def _extent(self, region: Region) -> tuple[int, int, int]:
        """The file offsets of a region's first element, its lowest byte and its end."""
        steps = list(zip(region, self.strides, strict=True))
        first = self.offset + sum(s.start * step for s, step in steps)
        reaches = [(s.stop - s.start - 1) * step for s, step in steps]
        low = first + sum(reach for reach in reaches if reach < 0)
        return first, low, low + sum(map(abs, reaches)) + self.dtype.itemsize

    def check(self, shape: Shape) -> RawArray:
        """Refuse a file that is too short to hold an array of `shape`."""
        if self._extent(tuple(slice(0, n) for n in shape))[2] > self.path.stat().st_size:
            raise damaged(self.path, TRUNCATED)
        return self

    def __call__(self, region: Region, out: np.ndarray) -> None:
        # Leading axes are looped over until what is left is one run of bytes, or a small slab.
        lead = 0
        while not self._is_run(out, lead) and self._slab_bytes(region, lead) > _MAX_MAPPED_BYTES:
            lead += 1
        is_run = self._is_run(out, lead)
        with self.path.open("rb") as file:
            for index, place in cells(region[:lead]):
                part = _within(out, place)
                first, low, end = self._extent((*(slice(i, i + 1) for i in index), *region[lead:]))
                if is_run:
                    file.seek(first)
                    if file.readinto(part.data.cast("B")) < part.nbytes:
                        raise damaged(self.path, TRUNCATED)
                    continue
                low -= low % mmap.ALLOCATIONGRANULARITY
                with mmap.mmap(file.fileno(), end - low, offset=low, access=mmap.ACCESS_READ) as m:
                    part[...] = np.ndarray(
                        part.shape, self.dtype, m, first - low, self.strides[lead:]
                    )

    def _slab_bytes(self, region: Region, lead: int) -> int:
        _, low, end = self._extent((slice(0, 1),) * lead + region[lead:])
        return end - low

    def _is_run(self, out: np.ndarray, lead: int) -> bool:
        part = _within(out, (0,) * lead)
        steps = zip(part.shape, part.strides, self.strides[lead:], strict=True)
        same_steps = all(n == 1 or mine == stored for n, mine, stored in steps)
        return out.dtype == self.dtype and part.flags.c_contiguous and same_steps
