"""Imaris 5.5 and later, which is HDF5. Only the full resolution is read."""

from __future__ import annotations

import math
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from volproc.grid import Box, Shape
from volproc.io.formats import require
from volproc.io.series import Region, Series, cells, damaged
from volproc.io.units import to_s, to_um

SUFFIXES = (".ims",)

_DEFLATE = 1  # HDF5's number for the filter


def _open(path: Path) -> Any:
    require("hdf5plugin", "imaris", path)  # registers LZ4, which Imaris 9 uses
    return require("h5py", "imaris", path).File(path, "r", locking=False)


def _text(node: Any, key: str) -> str:
    """Imaris keeps every attribute as an array of single characters."""
    value = "" if node is None else node.attrs.get(key, "")
    data = value.encode() if isinstance(value, str) else np.asarray(value).tobytes()
    return data.decode(errors="replace").rstrip("\0")


def _count(group: Any, word: str) -> int:
    return sum(name.startswith(word) for name in group)


def open_series(path: Path) -> list[Series]:
    with _open(path) as file:
        suffixes = ["", *range(1, int(_text(file, "NumberOfDataSets") or 1))]
        return [_describe(path, file, suffix) for suffix in suffixes]


def _describe(path: Path, file: Any, suffix: object) -> Series:
    level, about = file[f"DataSet{suffix}/ResolutionLevel 0"], file[f"DataSetInfo{suffix}"]
    counts = (_count(level, "TimePoint"), _count(level["TimePoint 0"], "Channel"))
    image, first = about["Image"], _follow(path, level["TimePoint 0"], "Channel 0")
    # The arrays themselves are padded to whole chunks.
    zyx = tuple(int(_text(first, f"ImageSize{axis}") or _text(image, axis)) for axis in "ZYX")
    files = {path: None}
    for t, c in np.ndindex(counts):
        data = _follow(path, _follow(path, level[f"TimePoint {t}"], f"Channel {c}"), "Data")
        if any(map(int.__lt__, data.shape, zyx)):
            raise damaged(path, f"it claims {zyx} voxels, but holds {data.shape}")
        files[Path(data.file.filename)] = None
    extents = (_extent(image, index) for index in (2, 1, 0))
    unit = _text(image, "Unit") or "um"
    z, y, x = (to_um(extent / n, unit) for extent, n in zip(extents, zyx, strict=True))
    data = first["Data"]
    return Series(
        name=str(path),
        axes="TCZYX",
        shape=(*counts, *zyx),
        dtype=data.dtype,
        grain=(1, 1, *map(min, data.chunks or (1, 1, 1), zyx)),
        read_into=partial(_read, path, level.name),
        files=tuple(files),
        title=str(suffix),
        voxel_size_um=(z, y, x),
        time_step_s=_time_step_s(about.get("TimeInfo"), counts[0]),
        channel_names=tuple(_text(about.get(f"Channel {c}"), "Name") for c in range(counts[1])),
    )


def _follow(path: Path, group: Any, name: str) -> Any:
    """A child, which may be a link to another file."""
    if (child := group.get(name)) is None:
        missing = getattr(group.get(name, getlink=True), "filename", f"{group.name}/{name}")
        raise damaged(path, f"{missing} is missing or unreadable")
    return child


def _extent(image: Any, index: int) -> float:
    return float(_text(image, f"ExtMax{index}") or 0) - float(_text(image, f"ExtMin{index}") or 0)


def _time_step_s(times: Any, count: int) -> float | None:
    try:
        first, last = (datetime.fromisoformat(_text(times, f"TimePoint{t}")) for t in (1, count))
    except ValueError:
        return None
    return to_s((last - first).total_seconds() / max(count - 1, 1), "s")


def _read(path: Path, level: str, region: Region, out: np.ndarray) -> None:
    box = Box.spanning(region[2:])
    with _open(path) as file:
        for (t, c), place in cells(region[:2]):
            data = file[f"{level}/TimePoint {t}/Channel {c}/Data"]
            settings = data.id.get_create_plist()
            filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
            if filters == [_DEFLATE]:
                _inflate(data, box, out[place])
            else:
                out[place] = data[box.slices]


def _inflate(data: Any, box: Box, out: np.ndarray) -> None:
    """Decompress outside HDF5, which is slower at it and lets only one thread in."""
    import imagecodecs

    chunk: Shape = data.chunks
    dtype = data.dtype
    for tile in box.tiles(chunk):
        part = tile & box
        stored = data.id.get_chunk_info_by_coord(tile.start)
        if stored.byte_offset is None or stored.filter_mask:
            out[part.slices_in(box)] = data[part.slices]
            continue
        packed = data.id.read_direct_chunk(tile.start)[1]
        values = imagecodecs.deflate_decode(packed, out=math.prod(chunk) * dtype.itemsize)
        out[part.slices_in(box)] = np.frombuffer(values, dtype).reshape(chunk)[part.slices_in(tile)]
