"""The colours and contrast with which viewers first show an image."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from volproc.grid import Box
from volproc.io.image import ImageInfo
from volproc.io.omezarr import ZarrImage
from volproc.io.zarr_group import ZarrGroup

_SAMPLE_VOXELS = 2**22
_RANKED_VOXELS = 2**18
_PERCENTILES = (0.1, 99.99)
_DISTINCT_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
_COLOURS_BY_NAME = {
    "blue|dapi|hoechst": "0000FF",
    "green|e?gfp|fitc": "00FF00",
    "red|rfp|tritc|mcherry|tdtomato": "FF0000",
    "cyan|cfp": "00FFFF",
    "yellow|yfp": "FFFF00",
    "magenta|cy5": "FF00FF",
    "gr[ae]y|alpha": "FFFFFF",
}


def display_settings(info: ImageInfo, stored: ZarrImage) -> dict[str, Any]:
    """The `omero` metadata of an image, from a small level of its stored pyramid."""
    sizes = [math.prod(level.array.shape[1:]) for level in stored.levels]
    small = stored.level(next(i for i, size in enumerate(sizes) if size <= _SAMPLE_VOXELS))
    times, *volume = small.info.shape
    middle = Box.at((times // 2, 0, 0, 0), (1, *volume))
    channels = []
    for index, colour in enumerate(_colours(info)):
        name = info.channel_names[index] if info.channel_names else None
        window = _window(small.read(middle, index), whole_range=info.rgb)
        shown = {"color": colour, "window": window, "active": not (info.rgb and index == 3)}
        channels.append(({"label": name} if name else {}) | shown)
    model = "color" if info.channels > 1 else "greyscale"
    defaults = {"model": model, "defaultT": 0, "defaultZ": info.shape[1] // 2}
    return {"channels": channels, "rdefs": defaults}


def _colours(info: ImageInfo) -> list[str]:
    if info.channels == 1:
        return ["FFFFFF"]
    named = [
        colour
        for name in info.channel_names
        for words, colour in _COLOURS_BY_NAME.items()
        if re.search(rf"\b({words})\b", name, re.IGNORECASE)
    ]
    if len(named) == len(set(named)) == info.channels:
        return named
    return [_DISTINCT_COLOURS[i % len(_DISTINCT_COLOURS)] for i in range(info.channels)]


def _window(values: np.ndarray, whole_range: bool) -> dict[str, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    start, end = low, high
    if whole_range and values.dtype == np.uint8:
        start, end = 0.0, 255.0
    elif low < high:
        # An odd step, so that it does not keep to a few columns.
        sample = finite[:: finite.size // _RANKED_VOXELS | 1].astype(np.float64)
        start, end = map(float, np.percentile(sample, _PERCENTILES))
    if start == end:  # a sparse mask, or a blank
        start, end = low, high if low < high else low + 1
    if values.dtype.kind in "iu":
        low, high = float(np.iinfo(values.dtype).min), float(np.iinfo(values.dtype).max)
    return {"min": low, "max": max(high, end), "start": start, "end": end}


def name_channels(group: ZarrGroup, names: Sequence[str]) -> None:
    """Label the channels of an image that has `display_settings`."""

    def named(attributes: dict[str, Any]) -> dict[str, Any]:
        attributes = copy.deepcopy(attributes)
        for channel, name in zip(group.ome(attributes)["omero"]["channels"], names, strict=True):
            channel["label"] = name
        return attributes

    group.update(named)
