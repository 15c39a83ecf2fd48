"""Reads OME-Zarr 0.4 and 0.5, the bioformats2raw layout, and plain Zarr arrays."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.io.image import Image, ImageInfo
from volproc.io.location import Location, Place
from volproc.io.series import check_claim
from volproc.io.units import to_s, to_um
from volproc.io.zarr_array import ZarrArray
from volproc.io.zarr_group import ZarrGroup, find_node

_AXES_BY_TYPE = {"time": "T", "channel": "C"}


@dataclass(frozen=True)
class Level:
    """One level of a pyramid."""

    array: ZarrArray
    scale: tuple[float, ...]
    """(t, z, y, x), in the store's units."""


class ZarrImage(Image):
    """An image in Zarr. `group` and `multiscale` are None for a plain array."""

    def __init__(
        self,
        levels: list[Level],
        info: ImageInfo,
        group: ZarrGroup | None = None,
        multiscale: dict[str, Any] | None = None,
    ) -> None:
        self.levels, self.info, self.group, self.multiscale = levels, info, group, multiscale
        self.array = levels[0].array
        self.location = group.location if group else self.array.location
        self.name = str(self.location)
        self.grain: Shape = self.array.chunk

    def read(self, box: Box, channel: int) -> np.ndarray:
        return self.array.read(box, channel)

    def fingerprint(self) -> str:
        return self.array.location.fingerprint()

    def is_bare_array_at(self, location: Location) -> bool:
        """Whether `location` is this array itself, and so no store that could hold results."""
        return self.group is None and location == self.location

    def factors(self, level: int) -> tuple[float, ...]:
        """How much coarser a level is than level 0, on (t, z, y, x)."""
        pairs = zip(self.levels[level].scale, self.levels[0].scale, strict=True)
        return tuple(coarse / fine for coarse, fine in pairs)

    def level(self, level: int) -> ZarrImage:
        """A level of the pyramid, as an image of its own."""
        sizes = zip(self.info.voxel_size_um, self.factors(level)[1:], strict=True)
        z_um, y_um, x_um = (size and size * factor for size, factor in sizes)
        shape = self.levels[level].array.shape
        info = replace(self.info, shape=shape, voxel_size_um=(z_um, y_um, x_um))
        return ZarrImage(self.levels[level:], info)


def is_zarr(source: Place) -> bool:
    location = Location.of(source)
    return not (location.path and location.path.is_file()) and find_node(location) is not None


def zarr_series(source: Place) -> list[Location]:
    """Where the images of a store are: itself, its numbered series, or a plate's fields."""
    location = Location.of(source)
    node = find_node(location)
    if node is None:
        raise VolprocError(f"There is no Zarr store at {location}. Check the path.")
    group = ZarrGroup(location, node[0])
    attributes = group.attributes()
    ome = group.ome(attributes)
    if node[1] is not None or "multiscales" in ome:
        return [location]
    if "plate" in ome or "well" in ome:
        parts = ome["plate"]["wells"] if "plate" in ome else ome["well"]["images"]
        return [found for part in parts for found in zarr_series(_child(location, part["path"]))]
    if "bioformats2raw.layout" in ome:
        if paths := (group / "OME").ome().get("series"):
            return [_child(location, path) for path in paths]
        series: list[Location] = []
        while find_node(location / len(series)):
            series.append(location / len(series))
        if series:
            return series
    own = attributes.get("volproc", {})
    if own.get("source"):
        return zarr_series(resolve_link(location, own["source"]))
    if "volproc" in attributes:
        raise VolprocError(f"{location} is not finished. Repeat the command that was writing it.")
    raise VolprocError(
        f"{location} is a Zarr group with no image. Give the path of an array in it."
    )


def linked_axes(location: Location, series: list[Location]) -> str | None:
    """The axes with which a store of results read its source. `series` is its `zarr_series`."""
    if series == [location]:  # it points nowhere, so its metadata need not be read again
        return None
    node = find_node(location)
    own = ZarrGroup(location, node[0]).attributes().get("volproc", {}) if node else {}
    return own.get("source_axes") if own.get("source") else None


def resolve_link(base: Location, link: str) -> Location:
    """Follow a path or URL that a store's metadata holds."""
    return Location.of(link if "://" in link or not base.path else base.path / link)


def open_zarr(source: Place, *, series: int | None = None, axes: str | None = None) -> ZarrImage:
    """Open an image. A store of results that were written apart opens as their source."""
    try:
        found = zarr_series(source)
        if series is None and len(found) > 1:
            raise VolprocError(
                f"{source} holds {len(found)} series. List them with `volproc info`, "
                "and choose one with --series."
            )
        if not 0 <= (series or 0) < len(found):
            raise VolprocError(f"{source} has no series {series}: it has 0 to {len(found) - 1}.")
        return _open_node(found[series or 0], axes or linked_axes(Location.of(source), found))
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise VolprocError(
            f"Cannot read {source}: its metadata is not valid OME-Zarr ({error!r})."
        ) from error


def _child(location: Location, path: str) -> Location:
    if ".." in str(path).split("/"):
        raise VolprocError(f"{location} names the path {path!r}, which lies outside it.")
    return location / path


def _open_node(location: Location, axes: str | None) -> ZarrImage:
    node = find_node(location)
    if node is None:
        raise VolprocError(f"{location} is missing from its store. Copy the store again.")
    zarr_format, metadata = node
    if metadata is None:
        return _open_multiscale(ZarrGroup(location, zarr_format), axes)
    rank = len(metadata["shape"])
    names = "".join(name or "?" for name in metadata.get("dimension_names") or ()).upper()
    stated = names if _are_axes(names, rank) else {2: "YX", 3: "ZYX"}.get(rank, "")
    array = ZarrArray(location, _checked_axes(axes or stated, rank, location), zarr_format)
    return ZarrImage([Level(array, (1.0,) * 4)], _plain_info(array))


def _are_axes(axes: str, rank: int) -> bool:
    return len(axes) == len(set(axes)) == rank and {"Y", "X"} <= set(axes) <= set("TCZYX")


def _checked_axes(axes: str, rank: int, location: Location) -> str:
    if not _are_axes(axes.upper(), rank):
        raise VolprocError(
            f"{location} has {rank} dimensions. Name each once with --axes, "
            "from T, C, Z, Y and X, such as --axes CZYX."
        )
    return axes.upper()


def _plain_info(array: ZarrArray) -> ImageInfo:
    check_claim(array.location, (array.channels, *array.shape), array.chunk, array.dtype)
    axes = "".join(axis for axis in "TCZYX" if axis in array.axes)
    return ImageInfo(array.shape, array.dtype, axes, array.channels)


def _open_multiscale(group: ZarrGroup, axes: str | None) -> ZarrImage:
    attributes = group.attributes()
    ome = group.ome(attributes)
    multiscale = ome["multiscales"][0]
    # Before 0.4, axes were bare names or left out.
    stated: list[Any] = [
        {"name": a} if isinstance(a, str) else a for a in multiscale.get("axes", "tczyx")
    ]
    letters = "".join(_AXES_BY_TYPE.get(a.get("type")) or a["name"].upper() for a in stated)
    letters = _checked_axes(axes or letters, len(stated), group.location)
    levels = []
    for dataset in multiscale["datasets"]:
        array = ZarrArray(_child(group.location, dataset["path"]), letters, group.zarr_format)
        scale = _scale(dataset, len(stated)) * _scale(multiscale, len(stated))
        levels.append(Level(array, array.tzyx(scale.tolist(), 1.0)))
    array, scale = levels[0].array, levels[0].scale
    units = array.tzyx([axis.get("unit") for axis in stated], None)
    z_um, y_um, x_um = map(to_um, scale[1:], units[1:])
    names = tuple(str(c.get("label") or "") for c in ome.get("omero", {}).get("channels", []))
    info = replace(
        _plain_info(array),
        channel_names=names if len(names) == array.channels and any(names) else (),
        voxel_size_um=(z_um, y_um, x_um),
        time_step_s=to_s(scale[0], units[0]),
        rgb=bool(attributes.get("volproc", {}).get("rgb")),
    )
    return ZarrImage(levels, info, group, {**multiscale, "axes": stated})


def _scale(entry: dict[str, Any], rank: int) -> np.ndarray:
    scale = np.ones(rank)
    for transform in entry.get("coordinateTransformations") or []:
        if transform["type"] == "scale":
            scale *= np.abs([float(step) for step in transform["scale"]])
    return scale
