"""Opening any source as an `Image`."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.arrays import ArrayImage
from volproc.io.image import Image, ImageInfo
from volproc.io.location import Location
from volproc.io.omezarr import is_zarr, linked_axes, open_zarr, zarr_series
from volproc.io.series import Entry, Series, SeriesImage

_MAX_LISTED = 12


def open_image(
    source: Any,
    *,
    series: int | str | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
) -> Image:
    """Open a path, a URL, an `Image`, or a Zarr, Dask or NumPy array, reading no pixels.

    Parameters
    ----------
    series
        Which series, position or tile, by number from 0 or by name. Needed if there are several.
    axes
        One letter of TCZYX for each axis, in the order in which the source stores them.
    voxel_size_um
        (z, y, x), replacing what the source states. None keeps an axis as it is.
    """
    found = open_series(source, axes=axes, voxel_size_um=voxel_size_um)
    return found[series_number(source, [title for title, _ in found], series)][1]()


def open_series(
    source: Any, *, axes: str | None = None, voxel_size_um: Sequence[float | None] | None = None
) -> list[tuple[str, Callable[[], Image]]]:
    """Each series' name, and a function that opens it."""
    openers: list[tuple[str, Callable[[], Image]]]
    if isinstance(getattr(source, "image", None), Image):  # what `volproc.open` gives
        source = source.image
    if isinstance(source, Image):
        openers = [("", lambda: source)]
    elif store := _zarr_store(source):
        places = zarr_series(store)
        axes = axes or linked_axes(store, places)
        openers = [(p.relative_to(store), partial(open_zarr, p, axes=axes)) for p in places]
    elif isinstance(source, Entry) or is_place(source):
        found = source.open() if isinstance(source, Entry) else _file_series(source)
        openers = [(series.title, partial(SeriesImage, series, axes)) for series in found]
    else:
        openers = [("", partial(ArrayImage, source, axes))]
    return [(title, partial(_with_voxel_size, opener, voxel_size_um)) for title, opener in openers]


@dataclass(frozen=True)
class Picture:
    """A whole image in memory."""

    pixels: np.ndarray
    """(channel, t, z, y, x). A palette image gives its indices."""
    info: ImageInfo
    palette: np.ndarray | None = None
    """The (entries, 3) 8-bit colours in which the file shows its values."""
    miniswhite: bool = False
    """The file shows 0 as white."""


def read_whole(source: Any, *, series: int | str | None = None, axes: str | None = None) -> Picture:
    """Read a source that fits in memory, such as a training image or a mask."""
    image = open_image(source, series=series, axes=axes)
    channels = image.read_channels(Box.of(image.info.shape))
    pixels = channels[0][np.newaxis] if len(channels) == 1 else np.stack(channels)
    if isinstance(image, SeriesImage):
        return Picture(pixels, image.info, image.series.palette, image.series.miniswhite)
    return Picture(pixels, image.info)


def series_number(source: object, titles: list[str], wanted: int | str | None) -> int:
    """Find a series by number or by name. None will do if there is only one."""
    if wanted is None and len(titles) == 1:
        return 0
    if str(wanted).isdecimal() and int(str(wanted)) < len(titles):
        return int(str(wanted))
    if titles.count(str(wanted)) == 1:
        return titles.index(str(wanted))
    listed = [f"{i} ({title})" if title else str(i) for i, title in enumerate(titles[:_MAX_LISTED])]
    listed += ["..."] * (len(titles) > _MAX_LISTED)
    if wanted is not None:
        raise VolprocError(f"{source} has no series {wanted}. It has: {', '.join(listed)}.")
    raise VolprocError(
        f"{source} holds {len(titles)} series: {', '.join(listed)}. Choose one with --series; "
        "`volproc info` describes them. If they are tiles of one mosaic, stitch them first, "
        "with BigStitcher for example: volproc does not stitch."
    )


def is_place(source: Any) -> bool:
    """Whether a source is a path or a URL, and not an array."""
    return isinstance(source, str | os.PathLike | Location)


def _zarr_store(source: Any) -> Location | None:
    """Where a source is, if it is Zarr in storage. That includes zarr-python's local arrays."""
    root = getattr(getattr(source, "store", None), "root", None)
    place = root / source.path if isinstance(root, Path) else source
    return Location.of(place) if is_place(place) and is_zarr(place) else None


def _file_series(source: Any) -> list[Series]:
    # Imported here, so that opening a Zarr store loads no other reader.
    from volproc.io import folders, formats

    if Location.of(source).path is None:
        raise VolprocError(
            f"There is no Zarr store at {source}. Check the address; other formats must be "
            "downloaded first."
        )
    # Links are not resolved: a file's neighbours and suffix are those of the name that was given.
    path = (
        Path(os.fspath(getattr(source, "url", source)).removeprefix("file://"))
        .expanduser()
        .absolute()
    )
    if not path.exists():
        raise VolprocError(f"{source} does not exist. Check the path.")
    if path.is_dir():
        entries = folders.without_previews(path, folders.scan(path))
    elif not (entries := folders.lavision_set(path) or []):
        return formats.open_file(path)
    if not entries:
        raise VolprocError(
            f"{source} holds no images itself. Give a Zarr store, a folder of planes, or a file "
            f"of one of these kinds: {' '.join(sorted(formats.by_suffix()))}."
        )
    if len(entries) == 1:
        return entries[0].open()
    return [
        replace(series, title=" ".join(dict.fromkeys([entry.title, series.title])).strip())
        for entry in entries
        for series in entry.open()
    ]


def _with_voxel_size(opener: Callable[[], Image], given: Sequence[float | None] | None) -> Image:
    image = opener()
    if given is None:
        return image
    if len(given) != 3 or not all(size is None or 0 < size < math.inf for size in given):
        raise VolprocError(
            f"The voxel size {list(given)} will not do. Give three lengths above 0, in "
            "micrometres: Z Y X."
        )
    stated = image.info.voxel_size_um
    z, y, x = (old if new is None else float(new) for old, new in zip(stated, given, strict=True))
    image = copy.copy(image)
    image.info = replace(image.info, voxel_size_um=(z, y, x))
    return image
