"""Writes calibrated OME-TIFF, a band of rows at a time."""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from volproc.grid import Box, round_up
from volproc.io.image import Channel, ImageInfo
from volproc.io.location import usable_cores

_SLAB_BYTES = 2**27
_STRIP_ROWS = 64
_MAX_CLASSIC_BYTES = 2**32 - 2**27


def read_slabs(channel: Channel, box: Box, rows: int | None = None) -> Iterator[np.ndarray]:
    """Read (planes, y, x) slabs in raster order, as deep as the source's grain if that fits.

    With `rows`, a plane too large for one slab comes in bands of a multiple of that many rows.
    """
    image, (height, width) = channel.image, box.shape[2:]
    row_bytes = width * image.info.dtype.itemsize
    depth = max(min(image.grain[1], _SLAB_BYTES // (height * row_bytes)), 1)
    band = round_up(_SLAB_BYTES // row_bytes or 1, rows) if rows else height
    for t, slab in np.ndindex(box.shape[0], -(-box.stop[1] // depth)):
        for y in range(box.start[2], box.stop[2], band):
            start = (box.start[0] + t, slab * depth, y, box.start[3])
            part = Box.at(start, (1, depth, band, width)) & box
            if part.size:
                yield channel.read(part)[0]


def write_ome_tiff(
    path: Path, channels: Sequence[Channel], names: Sequence[str], box: Box, dtype: np.dtype
) -> None:
    """Write a region of the channels, with the first one's calibration."""

    def encode(strip: np.ndarray) -> bytes:
        return bytes(imagecodecs.deflate_encode(strip.astype(dtype).tobytes(), level=1))

    def strips(pool: ThreadPoolExecutor) -> Iterator[bytes]:
        for t in range(box.start[0], box.stop[0]):
            frame = Box((t, *box.start[1:]), (t + 1, *box.stop[1:]))
            for channel in channels:
                for slab in read_slabs(channel, frame, _STRIP_ROWS):
                    starts = range(0, slab.shape[1], _STRIP_ROWS)
                    pieces = (plane[y : y + _STRIP_ROWS] for plane in slab for y in starts)
                    yield from pool.map(encode, pieces)

    info = channels[0].image.info
    shape = (box.shape[0], len(channels), *box.shape[1:])
    _, y_um, x_um = info.voxel_size_um
    # Programs that do not read OME-XML look here for the pixel size.
    per_cm = (1e4 / x_um, 1e4 / y_um) if x_um and y_um else None
    big = math.prod(shape) * dtype.itemsize > _MAX_CLASSIC_BYTES
    with (
        ThreadPoolExecutor(usable_cores()) as pool,
        tifffile.TiffWriter(path, bigtiff=big, ome=True) as tiff,
    ):
        tiff.write(
            strips(pool),
            shape=shape,
            dtype=dtype,
            photometric="minisblack",
            compression="zlib",
            rowsperstrip=_STRIP_ROWS,
            metadata=_metadata(info, names, path.name),
            resolution=per_cm,
            resolutionunit="centimeter" if per_cm else None,
        )


def _metadata(info: ImageInfo, names: Sequence[str], file_name: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "axes": "TCZYX",
        "Channel": {"Name": list(names)},
        # Not a random one, so that exporting twice gives the same bytes.
        "UUID": uuid.uuid5(uuid.NAMESPACE_URL, f"{file_name} {info}").urn,
    }
    for axis, size_um in zip("ZYX", info.voxel_size_um, strict=True):
        if size_um:
            metadata |= {f"PhysicalSize{axis}": size_um, f"PhysicalSize{axis}Unit": "µm"}
    if info.time_step_s:
        metadata |= {"TimeIncrement": info.time_step_s, "TimeIncrementUnit": "s"}
    return metadata
