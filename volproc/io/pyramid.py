"""The levels of a pyramid, and the OME-Zarr metadata that describes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from volproc.grid import Shape, ceil_div
from volproc.io.image import Image, ImageInfo
from volproc.io.omezarr import ZarrImage

COARSEST_SIDE_PX = 128
_AXIS_TYPES = {"T": "time", "C": "channel"}


@dataclass(frozen=True)
class Pyramid:
    axes: str
    """In stored order."""
    shapes: tuple[Shape, ...]
    multiscale: dict[str, Any]
    """The axes and the transforms. Levels are named 0, 1, 2."""

    def metadata(self, name: str, method: str, zarr_format: int) -> dict[str, Any]:
        """The OME metadata of an image with these levels, made by `method`."""
        about = {"name": name, "type": method, "metadata": {"method": f"volproc {method}"}}
        version = {"version": "0.4"} if zarr_format == 2 else {}
        return {"multiscales": [{**version, **about, **self.multiscale}]}


def plan_pyramid(info: ImageInfo) -> Pyramid:
    """Halve the finer axes first, until the image is small. Odd sizes keep their last row."""
    known = [size for size in info.voxel_size_um if size]
    sizes = [size or min(known, default=1.0) for size in info.voxel_size_um]
    steps = [(1, 1, 1)]
    shapes = [info.shape]
    while max(shapes[-1][1:]) > COARSEST_SIDE_PX:
        axes = list(zip(sizes, steps[-1], shapes[-1][1:], strict=True))
        finest = min(size * step for size, step, count in axes if count > 1)
        z, y, x = (f * 2 if n > 1 and size * f < 1.5 * finest else f for size, f, n in axes)
        steps.append((z, y, x))
        shapes.append(tuple(map(ceil_div, info.shape, (1, z, y, x))))
    base = (info.time_step_s, *info.voxel_size_um)
    units = ("second", "micrometer", "micrometer", "micrometer")
    known_units = info.on_axes(
        tuple(u if s else None for u, s in zip(units, base, strict=True)), None
    )
    multiscale = {
        "axes": [
            {"name": axis.lower(), "type": _AXIS_TYPES.get(axis, "space")}
            | ({"unit": unit} if unit else {})
            for axis, unit in zip(info.axes, known_units, strict=True)
        ],
        "datasets": [
            {"path": str(level), "coordinateTransformations": _transforms(info, base, (1, *step))}
            for level, step in enumerate(steps)
        ],
    }
    return Pyramid(info.axes, tuple(shapes), multiscale)


def _transforms(info: ImageInfo, base: tuple[float | None, ...], factors: Shape) -> list[dict]:
    pairs = [(size or 1.0, factor) for size, factor in zip(base, factors, strict=True)]
    scale = info.on_axes(tuple(size * factor for size, factor in pairs), 1.0)
    shift = info.on_axes(tuple((factor - 1) * size / 2 for size, factor in pairs), 0.0)
    return [
        {"type": "scale", "scale": list(scale)},
        {"type": "translation", "translation": list(shift)},
    ]


def _as_labelled(axis: dict[str, Any], letter: str) -> dict[str, Any]:
    """Another writer's axis, under the name that our arrays give it."""
    kind = _AXIS_TYPES.get(letter, "space")
    kept = axis if axis.get("type", kind) == kind else {}
    return kept | {"name": letter.lower(), "type": kind}


def pyramid_of(image: Image) -> Pyramid:
    """The levels that a result must have to line up with `image`."""
    if not isinstance(image, ZarrImage) or image.multiscale is None:
        return plan_pyramid(image.info)
    source = image.multiscale
    if any("coordinateTransformations" not in dataset for dataset in source["datasets"]):
        return plan_pyramid(image.info)  # older than 0.4
    multiscale = {
        "axes": list(map(_as_labelled, source["axes"], image.array.axes)),
        "datasets": [
            {"path": str(level), "coordinateTransformations": dataset["coordinateTransformations"]}
            for level, dataset in enumerate(source["datasets"])
        ],
    }
    if source.get("coordinateTransformations"):
        multiscale["coordinateTransformations"] = source["coordinateTransformations"]
    shapes = tuple(level.array.shape for level in image.levels)
    return Pyramid(image.array.axes, shapes, multiscale)
