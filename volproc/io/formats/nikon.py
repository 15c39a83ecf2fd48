"""Nikon ND2."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from volproc.grid import Shape
from volproc.io.formats import require
from volproc.io.series import Region, Series, cells, damaged
from volproc.io.units import to_s, to_um

SUFFIXES = (".nd2",)

_AXES = {**{axis: axis for axis in "TCZYXS"}, "P": "R"}


def open_series(path: Path) -> list[Series]:
    with require("nd2", "nikon", path).ND2File(path) as file:
        axes = "".join(_AXES.get(axis, "Q") for axis in file.sizes)
        loops = sum(axis not in "CYXS" for axis in axes)
        frames, stored = math.prod(file.shape[:loops]), file.attributes.sequenceCount
        if stored < frames:  # nd2 would give zeros for the rest
            raise damaged(path, f"it holds {stored} of the {frames} frames that it lists")
        compressed = file.is_legacy or file.attributes.compressionType == "lossless"
        series = Series(
            name=str(path),
            axes=axes,
            shape=file.shape,
            dtype=file.dtype,
            grain=(1,) * loops + file.shape[loops:] if compressed else (1,) * len(axes),
            read_into=partial(_read, path, file.shape[:loops]),
            files=(path,),
            **_calibration(file),
        )
    return [series]


def _calibration(file: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for loop in file.experiment:
        if loop.type == "TimeLoop":
            found["time_step_s"] = to_s(loop.parameters.periodMs, "ms")
    if channels := getattr(file.metadata, "channels", None):
        volume = channels[0].volume
        sizes = zip(volume.axesCalibration[::-1], volume.axesCalibrated[::-1], strict=True)
        found["voxel_size_um"] = tuple(to_um(size, "um") if ok else None for size, ok in sizes)
        found["channel_names"] = tuple(channel.channel.name for channel in channels)
    return found


def _read(path: Path, loops: Shape, region: Region, out: np.ndarray) -> None:
    with require("nd2", "nikon", path).ND2File(path) as file:
        for index, place in cells(region[: len(loops)]):
            frame = np.ravel_multi_index(index, loops) if loops else 0
            out[place] = file.read_frame(frame)[region[len(loops) :]]
