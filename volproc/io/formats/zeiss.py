"""Zeiss CZI. czifile lists the subblocks, and they are decoded here.

Its 2019 release, the last for Python 3.11, cannot decode the Zstandard that ZEN now writes.
"""

from __future__ import annotations

import math
import struct
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.io.formats import require
from volproc.io.raw import TRUNCATED, RawArray, c_strides
from volproc.io.series import Region, Series, damaged
from volproc.io.units import to_s, to_um

SUFFIXES = (".czi",)

_SERIES_AXES = {
    "S": "scene",
    "B": "block",
    "V": "view",
    "R": "rotation",
    "I": "illumination",
    "H": "phase",
    "M": "tile",
}
_JPEG, _LZW, _JPEG_XR, _ZSTD, _ZSTD_WITH_HEADER = 1, 2, 4, 5, 6


@dataclass(frozen=True)
class _Subblock:
    position: int
    entry_bytes: int
    compression: int
    dtype: np.dtype
    samples: int
    series: Shape
    box: Box
    """On (t, c, z, y, x)."""


def _subblock(entry: Any) -> _Subblock:
    if hasattr(entry, "dimension_entries"):  # czifile 2019
        spans = {d.dimension: (d.start, d.size) for d in entry.dimension_entries}
    else:
        spans = dict(zip(entry.dims, zip(entry.start, entry.shape, strict=True), strict=True))
        spans |= {"S": (max(entry.scene_index, 0), 1), "M": (max(entry.mosaic_index, 0), 1)}
    start, shape = zip(*(spans.get(axis, (0, 1)) for axis in "TCZYX"), strict=True)
    return _Subblock(
        entry.file_position,
        entry.storage_size,
        int(entry.compression),
        np.dtype(entry.dtype).base,
        entry.shape[-1],
        tuple(spans.get(axis, (0, 1))[0] for axis in _SERIES_AXES),
        Box.at(start, shape),
    )


def open_series(path: Path) -> list[Series]:
    czifile = require("czifile", "zeiss", path)
    with warnings.catch_warnings(action="ignore"), czifile.CziFile(str(path)) as file:
        header = file.header
        if max(header.directory_position, header.metadata_position) >= path.stat().st_size:
            raise damaged(path, TRUNCATED)
        entries = file.subblock_directory
        if header.file_part or any(entry.file_part for entry in entries):
            raise VolprocError(f"{path} is part of a split CZI. Save it from ZEN as one file.")
        xml = ElementTree.fromstring(file.metadata() or "<none/>")
        # Subblocks that are stored smaller than they are shown belong to the pyramid.
        blocks = [_subblock(entry) for entry in entries if entry.stored_shape == entry.shape]
    if not blocks:
        raise damaged(path, "it holds no pixels at full resolution")
    groups = defaultdict(list)
    for block in blocks:
        groups[block.series].append(block)
    varies = [len(set(column)) > 1 for column in zip(*groups, strict=True)]
    titles = (
        " ".join(
            f"{w} {i}" for w, i, v in zip(_SERIES_AXES.values(), key, varies, strict=True) if v
        )
        for key in sorted(groups)
    )
    return [
        _describe(path, xml, title, groups[key])
        for title, key in zip(titles, sorted(groups), strict=True)
    ]


def _describe(path: Path, xml: Element, title: str, blocks: list[_Subblock]) -> Series:
    starts = np.array([block.box.start for block in blocks])
    stops = np.array([block.box.stop for block in blocks])
    # A subblock's x and y are on the stage, which may have moved between planes or times.
    if len(np.unique(starts[:, :3], axis=0)) == len(blocks):
        stops[:, 3:] -= starts[:, 3:]
        starts[:, 3:] = 0
    origin = starts.min(axis=0)
    starts, stops = starts - origin, stops - origin
    shape = tuple(stops.max(axis=0).tolist())
    if sum(block.box.size for block in blocks) < math.prod(shape):
        raise damaged(path, f"{title or 'it'} lacks some of the planes of its {shape} (TCZYX)")
    samples = max(block.samples for block in blocks)
    packed = [block.box.shape for block in blocks if block.compression] or [(1,) * 5]
    steps = [xml.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "ZYX"]
    z, y, x = (to_um(step, "m") for step in steps)
    dimensions = ".//Information/Image/Dimensions"
    names = [c.get("Name", "") for c in xml.iterfind(f"{dimensions}/Channels/Channel")]
    return Series(
        name=str(path),
        axes="TCZYXS",
        shape=(*shape, samples),
        dtype=np.result_type(*{block.dtype for block in blocks}),
        grain=(*np.max(packed, axis=0).tolist(), samples),
        read_into=partial(_read, path, blocks, starts, stops),
        files=(path,),
        title=title,
        voxel_size_um=(z, y, x),
        time_step_s=to_s(xml.findtext(f"{dimensions}/T/Positions/Interval/Increment"), "s"),
        channel_names=tuple(names[origin[1] : origin[1] + shape[1]]),
        rgb=samples > 1,
    ).squeeze()


def _read(
    path: Path,
    blocks: list[_Subblock],
    starts: np.ndarray,
    stops: np.ndarray,
    region: Region,
    out: np.ndarray,
) -> None:
    box = Box.spanning(region[:5])
    out[...] = 0  # overlapping subblocks may leave corners bare
    with path.open("rb") as file:
        for i in np.flatnonzero(((starts < box.stop) & (stops > box.start)).all(axis=1)):
            block = blocks[i]
            placed = Box.at(starts[i].tolist(), block.box.shape)
            part = placed & box
            file.seek(block.position)
            kind, metadata_bytes, _, data_bytes = struct.unpack("<16s16xiiq", file.read(48))
            offset = block.position + 48 + max(240, block.entry_bytes) + metadata_bytes
            if not kind.startswith(b"ZISRAWSUBBLOCK") or offset + data_bytes > path.stat().st_size:
                raise damaged(path, TRUNCATED)
            shape = (*placed.shape, block.samples)
            # CZI's own order is blue, green, red; the JPEG decoders give red first.
            is_bgr = block.samples > 1 and block.compression not in (_JPEG, _JPEG_XR)
            order = [2, 1, 0, 3][: block.samples] if is_bgr else slice(None)
            if block.compression:
                file.seek(offset)
                values = _decode(file.read(data_bytes), block).reshape(shape)
                values = values[part.slices_in(placed)]
            else:
                values = np.empty((*part.shape, block.samples), block.dtype)
                array = RawArray(path, offset, block.dtype, c_strides(shape, block.dtype.itemsize))
                array((*part.slices_in(placed), slice(0, block.samples)), values)
            out[part.slices_in(box)] = values[..., order][..., region[5]]


def _decode(data: bytes, block: _Subblock) -> np.ndarray:
    import imagecodecs

    size = block.box.size * block.samples * block.dtype.itemsize
    if block.compression == _JPEG:
        return imagecodecs.jpeg8_decode(data)
    if block.compression == _JPEG_XR:
        return imagecodecs.jpegxr_decode(data)
    if block.compression == _LZW:
        return np.frombuffer(imagecodecs.lzw_decode(data, out=size), block.dtype)
    if block.compression not in (_ZSTD, _ZSTD_WITH_HEADER):
        raise ValueError(f"its compression, number {block.compression}, is not supported")
    header = data[: data[0]] if block.compression == _ZSTD_WITH_HEADER else b""
    values = np.frombuffer(imagecodecs.zstd_decode(data[len(header) :], out=size), np.uint8)
    if header == b"\3\1\1" and block.dtype.itemsize == 2:  # all low bytes, then all high bytes
        low, high = values.reshape(2, -1)
        return high.astype(np.uint16) << 8 | low
    return values.view(block.dtype)
