"""The `info` verb."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from volproc.api import verb
from volproc.errors import VolprocError
from volproc.io.collection import Member, find_members
from volproc.io.image import Image
from volproc.io.location import Location
from volproc.io.omezarr import ZarrImage, is_zarr
from volproc.io.series import SeriesImage
from volproc.io.sources import is_place, open_series, series_number
from volproc.io.store import Store
from volproc.io.zarr_group import NGFF_VERSIONS


@verb
def info(
    source: Any,
    *,
    series: int | str | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
) -> dict[str, Any]:
    """Describe a source, reading no pixels.

    One image gives its "axes", "shape", "dtype", "voxel_size_um" and more. Several series give
    a list of those under "series", and a folder of images one under "members". In these lists,
    what cannot be read has an "error" instead.
    """
    options: dict[str, Any] = {"axes": axes, "voxel_size_um": voxel_size_um}
    if members := find_members(source, split_series=series is None):
        return {"source": str(source), "members": [_member(m, series, options) for m in members]}
    results = _results(source)
    try:
        found = open_series(source, **options)
    except VolprocError:
        if not results.get("results"):
            raise
        return {"source": str(source), **results}  # a study has tables and no image
    if len(found) == 1 or series is not None:
        image = found[series_number(source, [title for title, _ in found], series)][1]()
        return {"source": image.name, **_describe(image), **results}
    listed = []
    for number, (title, open_it) in enumerate(found):
        try:
            described = _describe(open_it())
        except VolprocError as error:
            described = {"error": str(error)}
        listed.append({"series": number, "name": title, **described})
    return {"source": str(source), "series": listed}


def _member(member: Member, series: int | str | None, options: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"name": member.name, **info(member.source, series=series, **options)}
    except VolprocError as error:
        return {"name": member.name, "source": str(member.source), "error": str(error)}


def _describe(image: Image) -> dict[str, Any]:
    about = image.info
    shape = about.on_axes(about.shape, about.channels)
    described = {
        "axes": about.axes,
        "shape": list(shape),
        "dtype": about.dtype.name,
        "bytes": math.prod(shape) * about.dtype.itemsize,
        "voxel_size_um": {a: s for a, s in zip("zyx", about.voxel_size_um, strict=True) if s},
        "time_step_s": about.time_step_s,
        "channels": about.channels,
        "channel_names": list(about.channel_names),
    }
    if isinstance(image, SeriesImage):
        described |= {"stored_axes": image.stored_axes, "files": len(image.series.files)}
    elif isinstance(image, ZarrImage):
        described |= {
            "stored_axes": image.array.axes,
            "ngff": NGFF_VERSIONS[image.array.zarr_format] if image.multiscale else None,
            "levels": [list(about.on_axes(x.array.shape, about.channels)) for x in image.levels],
            "chunk": list(about.on_axes(image.grain, 1)),
        }
    return described


def _results(source: Any) -> dict[str, Any]:
    if not is_place(source) or not is_zarr(source):
        return {}
    try:
        store = Store.open(Location.of(source))
    except VolprocError:
        return {}  # several series, each with results of its own
    return {
        "labels": (store.group / "labels").ome().get("labels", []),
        "tables": (store.group / "tables").attributes().get("tables", []),
        "results": {name: (store.record(name) or {})["summary"] for name in store.finished()},
    }
