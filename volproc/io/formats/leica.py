"""Leica LIF. liffile finds each image's XML and bytes; they are then read where they lie."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from volproc.errors import VolprocError
from volproc.io.formats import require
from volproc.io.raw import TRUNCATED, RawArray
from volproc.io.series import Region, Series, damaged
from volproc.io.units import to_s, to_um

SUFFIXES = (".lif", ".lof")

_DESCRIPTION = "./Data/Image/ImageDescription"
_AXES = {"1": "X", "2": "Y", "3": "Z", "4": "T", "6": "A", "10": "M"}
_RGB_TAGS = ["1", "2", "3"]


def open_series(path: Path) -> list[Series]:
    liffile = require("liffile", "leica", path)
    with liffile.LifFile(path) as file:
        images = [image for image in file.images if not image.is_flim]
        if not images:
            raise VolprocError(f"{path} holds no intensity images. Export them from LAS X.")
        return [_describe(path, image) for image in images]


def _describe(path: Path, image: Any) -> Series:
    xml: Element = image.xml_element
    dimensions = xml.findall(f"{_DESCRIPTION}/Dimensions/DimensionDescription")
    dimensions.sort(key=lambda dimension: -int(dimension.attrib["BytesInc"]))
    axes = "".join(_AXES.get(dimension.attrib["DimID"], "Q") for dimension in dimensions)
    shape = tuple(int(dimension.attrib["NumberOfElements"]) for dimension in dimensions)
    strides = tuple(int(dimension.attrib["BytesInc"]) for dimension in dimensions)
    channels = xml.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    rgb = sorted(channel.get("ChannelTag", "") for channel in channels) == _RGB_TAGS
    channels.sort(key=lambda channel: int(channel.attrib["ChannelTag" if rgb else "BytesInc"]))
    try:
        start = image.memory_block.offset
    except KeyError:
        raise damaged(path, TRUNCATED) from None
    arrays = tuple(
        RawArray(path, start + int(channel.attrib["BytesInc"]), _dtype(channel), strides)
        for channel in channels
    )
    # A length runs from the first voxel's centre to the last one's.
    steps = {
        axis: (float(dimension.attrib["Length"]) / (count - 1), dimension.get("Unit"))
        for axis, count, dimension in zip(axes, shape, dimensions, strict=True)
        if count > 1
    }
    z, y, x = (to_um(*steps.get(axis, (None, None))) for axis in "ZYX")
    series = Series(
        name=str(path),
        axes="C" + axes,
        shape=(len(arrays), *shape),
        dtype=np.result_type(*(array.dtype for array in arrays)),
        grain=(1,) * (1 + len(shape)),
        read_into=partial(_read, tuple(array.check(shape) for array in arrays)),
        files=(path,),
        title=image.path,
        voxel_size_um=(z, y, x),
        time_step_s=to_s(*steps.get("T", (None, None))),
        channel_names=tuple(map(_channel_name, channels)),
        rgb=rgb,
    ).squeeze()
    # An xz scan has no Y: its one plane is shown as it was scanned.
    if "Y" not in axes and "Z" in series.axes:
        return replace(series, axes=series.axes.replace("Z", "Y"), voxel_size_um=(None, z, x))
    return series


def _dtype(channel: Element) -> np.dtype:
    item_bytes = next(n for n in (1, 2, 4, 8) if int(channel.attrib["Resolution"]) <= 8 * n)
    return np.dtype(f"<{'f' if channel.get('DataType') == '1' else 'u'}{item_bytes}")


def _channel_name(channel: Element) -> str:
    """Newer files name the dye. Older ones have only the colour that the channel was shown in."""
    dye = channel.findtext("ChannelProperty[Key='DyeName']/Value") or ""
    return dye.removeprefix("Leica/") or channel.get("LUTName", "")


def _read(arrays: tuple[RawArray, ...], region: Region, out: np.ndarray) -> None:
    for array, part in zip(arrays[region[0]], out, strict=True):
        array(region[1:], part)
