"""The pixels of TIFF pages: where they lie, and how to decode part of them."""

from __future__ import annotations

import logging
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from volproc.errors import VolprocError
from volproc.grid import Box, Shape, ceil_div
from volproc.io.raw import TRUNCATED, RawArray, c_strides
from volproc.io.series import Region, cells, damaged, reading

# What tifffile logs of a damaged file is checked here, and raised as one message.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

Stamp = tuple[int, int]

# No encoder shrinks a segment by more than this: none, LZW, deflate, PackBits, and the rest.
_MAX_RATIOS = {1: 1, 5: 4096, 8: 1032, 32946: 1032, 32773: 64}
_MAX_RATIO = 2**20
_SMALL_BYTES = 2**26


def open_tiff(path: Path) -> Any:
    """Open one file alone. tifffile would open a whole OME set, and fill its gaps with zeros."""
    tiff = tifffile.TiffFile(path, is_ome=False)
    if not tiff.pages:
        tiff.close()
        raise damaged(path, TRUNCATED)
    return tiff


def check_last_page(tiff: tifffile.TiffFile, path: Path) -> None:
    """Refuse a file whose last readable page points at another."""
    layout = tiff.tiff
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    link = tiff.filehandle.read(layout.offsetsize)
    if len(link) < layout.offsetsize or struct.unpack(layout.offsetformat, link)[0]:
        raise damaged(path, f"the file ends, or is broken, after page {len(tiff.pages)}")


class Page:
    """One page, as (separate samples, depth, y, x, interleaved samples). It holds no open file."""

    def __init__(self, page: Any) -> None:
        key, handle = page.keyframe, page.parent.filehandle
        self.path = Path(handle.path)
        self.shape: Shape = key.shaped
        if key.dtype is None:
            raise damaged(self.path, f"its {key.bitspersample}-bit pixels are of no known type")
        self.dtype = np.dtype(key.dtype)
        self.rgb = key.photometric in (2, 6)
        _, _, height, width, samples = self.shape
        offsets = np.array(page.dataoffsets, np.int64)
        counts = np.array(page.databytecounts, np.int64)[: len(offsets)]
        self.raw: RawArray | None = None
        if key.is_final and np.array_equal(np.diff(offsets), counts[:-1]):
            stored = self.dtype.newbyteorder(page.parent.byteorder)
            strides = c_strides(self.shape, stored.itemsize)
            self.raw = RawArray(self.path, int(offsets[0]), stored, strides)
            self.grain: Shape = (1, 1, 1, 1, samples)
            if offsets[0] + key.nbytes > handle.size:
                raise damaged(self.path, TRUNCATED)
            return
        if key.is_tiled:
            self.grain = (1, key.tiledepth, key.tilelength, key.tilewidth, samples)
        else:
            self.grain = (1, 1, min(key.rowsperstrip, height), width, samples)
        self.counts = tuple(map(ceil_div, self.shape, self.grain))
        most_bytes = int(counts.max(initial=0)) * _MAX_RATIOS.get(key.compression, _MAX_RATIO)
        needed_bytes = math.prod(map(min, self.grain, self.shape)) * key.bitspersample // 8
        if math.prod(self.counts) > len(counts) or needed_bytes > max(most_bytes, _SMALL_BYTES):
            raise damaged(self.path, f"it claims {height} × {width} pixels, but holds fewer")
        if (offsets + counts).max() > handle.size:
            raise damaged(self.path, TRUNCATED)
        if key.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise VolprocError(
                f"Cannot read {self.path}: its compression ({key.compression!r}) is not "
                "supported. Save it again uncompressed, or with LZW or zlib."
            )
        self.segments = np.stack([offsets, counts], axis=1)
        self.decode = partial(key.decode, jpegtables=page.jpegtables, jpegheader=key.jpegheader)

    def read_into(self, region: Region, out: np.ndarray) -> None:
        if self.raw:
            self.raw(region, out)
            return
        box = Box.spanning(region)
        touched = np.mgrid[box.coarsen(self.grain).slices].reshape(5, -1)
        with self.path.open("rb") as file:
            for index in np.ravel(np.ravel_multi_index(tuple(touched), self.counts)).tolist():
                offset, count = self.segments[index].tolist()
                file.seek(offset)
                values, (sample, z, y, x, _), shape = self.decode(file.read(count) or None, index)
                (target_z, from_z), (target_y, from_y), (target_x, from_x) = map(
                    _overlap, region[1:4], (z, y, x), shape
                )
                # A segment of no bytes is how a sparse file stores zeros.
                out[sample - region[0].start, target_z, target_y, target_x] = (
                    0 if values is None else values[from_z, from_y, from_x, region[4]]
                )


def _overlap(span: slice, start: int, length: int) -> tuple[slice, slice]:
    """Where a span and a segment meet: within the span, and within the segment."""
    low, high = max(span.start, start), min(span.stop, start + length)
    return slice(low - span.start, high - span.start), slice(low - start, high - start)


def stamp(path: Path) -> Stamp:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


@lru_cache(maxsize=32)
def _file_pages(path: Path, stamp: Stamp) -> list[Page]:
    with reading(path), open_tiff(path) as tiff:
        check_last_page(tiff, path)
        return [Page(page) for page in tiff.pages]


def file_pages(path: Path) -> list[Page]:
    """Every page of a file. A process parses a file once, not once for each block."""
    return _file_pages(path, stamp(path))


@dataclass(frozen=True)
class PageStack:
    """Reads an array whose last axes are those of a page, give or take axes of length 1."""

    shape: Shape
    page_shape: Shape
    page_at: Callable[[int], Page]

    def __post_init__(self) -> None:
        mine, page = ([n for n in shape if n > 1] for shape in (self.shape, self.page_shape))
        if mine[len(mine) - len(page) :] != page:
            raise ValueError(f"its metadata says {self.shape}, but its pages are {tuple(page)}")

    def grain(self, page_grain: Shape) -> Shape:
        inner = [min(g, n) for g, n in zip(page_grain, self.page_shape, strict=True) if n > 1]
        return tuple(inner.pop() if n > 1 and inner else 1 for n in self.shape[::-1])[::-1]

    def __call__(self, region: Region, out: np.ndarray) -> None:
        spans = [span for span, n in zip(region, self.shape, strict=True) if n > 1]
        inner = tuple(spans.pop() if n > 1 else slice(0, 1) for n in self.page_shape[::-1])[::-1]
        outer_shape = [n for n in self.shape if n > 1][: len(spans)]
        out = out.reshape([span.stop - span.start for span in (*spans, *inner)])  # always a view
        for index, place in cells(tuple(spans)):
            page = self.page_at(int(np.ravel_multi_index(index, outer_shape)) if index else 0)
            with reading(page.path):
                page.read_into(inner, out[place])
