"""A result's labels, alone or after the image's channels, as OME-TIFF."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.io.image import Channel, Image
from volproc.io.regions import read_box
from volproc.io.tiff_file import write_ome_tiff
from volproc.ops.result import Result

Region = str | Sequence[slice] | None
SUFFIX = ".ome.tif"

_EXACT_IN_FLOAT32 = 2**24


def write(
    result: Result, path: Path, region: Region = None, with_image: bool = False
) -> dict[str, Any]:
    labels = result.labels.image
    labels.info = replace(
        labels.info, voxel_size_um=tuple(result.record["identity"]["voxel_size_um"])
    )
    channels, names = _channels(result.image.image) if with_image else ([], [])
    # Ids are 1..N, and Fiji has no 32-bit integers, so the narrowest type that holds them is best.
    count = result.summary.get("count")
    dtype = labels.info.dtype if count is None else np.min_scalar_type(max(count, 256))
    if with_image:
        dtype = np.result_type(dtype, channels[0].image.info.dtype)
        if dtype.itemsize == 8 and channels[0].image.info.dtype.itemsize < 8:
            exact = count is not None and count <= _EXACT_IN_FLOAT32
            narrow = channels[0].image.info.dtype in (np.float32, np.int8, np.int16)
            dtype = np.dtype(np.float32) if exact and narrow else dtype
    return _write(path, [*channels, Channel(labels)], [*names, result.name], region, dtype)


def write_image(image: Image, path: Path, region: Region) -> dict[str, Any]:
    return _write(path, *_channels(image), region, image.info.dtype)


def _channels(image: Image) -> tuple[list[Channel], list[str]]:
    numbers = range(image.info.channels)
    names = image.info.channel_names or [f"channel {number}" for number in numbers]
    return [Channel(image, number) for number in numbers], list(names)


def _write(
    path: Path,
    channels: list[Channel],
    names: list[str],
    region: Region,
    dtype: np.dtype,
) -> dict[str, Any]:
    if dtype.kind in "iu" and dtype.itemsize == 8:  # OME has no such type
        dtype = np.dtype(np.float64)
    box = _box(region, channels[0].shape)
    write_ome_tiff(path, channels, names, box, dtype)
    return {"shape": box.shape, "dtype": dtype.name, "channels": names}


def _box(region: Region, shape: Shape) -> Box:
    box = Box.of(shape) if region is None else read_box(region, shape)
    if box and box.size:
        return box
    raise VolprocError(
        f"The region holds no voxels of the image, whose (t, z, y, x) is {shape}. "
        "Give a box as Z0:Z1,Y0:Y1,X0:X1, such as 0:50,100:600,:"
    )
