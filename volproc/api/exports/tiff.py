"""A result's labels, alone or after the image's channels, as OME-TIFF."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.io.image import Channel, Image
from volproc.io.tiff_file import write_ome_tiff
from volproc.ops.result import Result

SUFFIX = ".ome.tif"

_EXACT_IN_FLOAT32 = 2**24


def write(
    result: Result, path: Path, region: Sequence[slice] | None = None, with_image: bool = False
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


def write_image(image: Image, path: Path, region: Sequence[slice] | None) -> dict[str, Any]:
    return _write(path, *_channels(image), region, image.info.dtype)


def _channels(image: Image) -> tuple[list[Channel], list[str]]:
    numbers = range(image.info.channels)
    names = image.info.channel_names or [f"channel {number}" for number in numbers]
    return [Channel(image, number) for number in numbers], list(names)


def _write(
    path: Path,
    channels: list[Channel],
    names: list[str],
    region: Sequence[slice] | None,
    dtype: np.dtype,
) -> dict[str, Any]:
    if dtype.kind in "iu" and dtype.itemsize == 8:  # OME has no such type
        dtype = np.dtype(np.float64)
    box = _box(region, channels[0].shape)
    write_ome_tiff(path, channels, names, box, dtype)
    return {"shape": box.shape, "dtype": dtype.name, "channels": names}


def _box(region: Sequence[slice] | None, shape: Shape) -> Box:
    """Slices count from the last axis of (t, z, y, x). They are cut short at the image's edge."""
    if region is None:
        return Box.of(shape)
    if 2 <= len(region) <= 4 and all(isinstance(s, slice) and not s.step for s in region):
        spans = [
            range(n)[s] for n, s in zip(shape, [*[slice(None)] * 4, *region][-4:], strict=True)
        ]
        box = Box(tuple(span.start for span in spans), tuple(span.stop for span in spans))
        if box.size:
            return box
    raise VolprocError(
        f"The region holds no voxels of the image, whose (t, z, y, x) is {shape}. "
        "Give START:STOP for each of Z, Y and X, such as --region 0:50 100:600 :"
    )
