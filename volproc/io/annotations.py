"""From a user's training data to annotated planes. Every problem is named before any training."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from volproc.errors import VolprocError, refuse_all
from volproc.grid import spread_indices
from volproc.io.annotation_files import Pairing, bare_name, is_outlines, pair_files
from volproc.io.fingerprint import checksum
from volproc.io.image import Channel, Image, VoxelSize
from volproc.io.masks import MAX_SPECK_PX, SPECK, read_marks
from volproc.io.planes import (
    count_planes,
    read_origin,
    read_planes,
    signal_channel,
    split_plane_name,
)
from volproc.io.rois import read_outlines
from volproc.io.sources import open_image
from volproc.kernels.intensity import Intensity
from volproc.kernels.outlines import renumber

MAX_PIXELS = 2**30
MAX_NEGATIVE_PLANES = 8


@dataclass(frozen=True, eq=False)
class AnnotatedPlane:
    name: str
    pixels: np.ndarray
    """(y, x), as stored."""
    labels: np.ndarray
    """(y, x) int32, as drawn. Outlines that touch have different ids."""
    intensity: Intensity
    """That of the plane's volume, which is what inference standardises by."""
    group: str
    """Planes of one group belong on one side of a split: an animal's folder, or else a volume."""
    z: int
    """The plane's number in its volume."""
    voxel_size_um: VoxelSize


@dataclass(frozen=True)
class Annotated:
    planes: list[AnnotatedPlane]
    notes: list[str]
    """What the user should be told, such as outlines that were clipped."""


def load_annotated(
    data: Sequence[str | os.PathLike[str]],
    *,
    measure: Callable[[Channel], Intensity],
    channel: int | str | None = None,
) -> Annotated:
    """Read the annotated planes and negatives in files and folders.

    `measure` gives a volume's intensity, and should be the function that inference uses.
    """
    pairings, problems, notes = pair_files([Path(path) for path in data])
    loaded: list[tuple[Pairing, AnnotatedPlane]] = []
    for pairing in pairings:
        room_px = MAX_PIXELS - sum(plane.pixels.size for _, plane in loaded)
        try:
            planes = _load(pairing, channel, measure, room_px, notes)
        except VolprocError as error:
            named = pairing.image.name in str(error)
            problems.append(str(error) if named else f"{pairing.image}: {error}")
        else:
            loaded += [(pairing, plane) for plane in planes]
    if not problems and not any(plane.labels.any() for _, plane in loaded):
        empty = [str(path) for pairing in pairings for path in pairing.annotations]
        problems.append(
            f"The annotations hold no object at all: {', '.join(empty)}. Outline some objects."
            if empty
            else f"There is no annotated image in {', '.join(map(str, data))}. Give NAME.tif with "
            "ImageJ outlines in NAME.zip, or with a mask in NAME_truth.tif."
        )
    refuse_all(problems, "The training data")
    return Annotated(_regroup(loaded), notes)


def _load(
    pairing: Pairing,
    chosen: int | str | None,
    measure: Callable[[Channel], Intensity],
    room_px: int,
    notes: list[str],
) -> list[AnnotatedPlane]:
    path = pairing.image
    image = open_image(path)
    shape = image.info.shape
    is_stack = count_planes(shape) > 1
    origin = None if is_stack else read_origin(path)
    channel = signal_channel(image, None if origin else chosen)  # `sample` has chosen already
    labels = _read_labels(pairing, image, room_px // (shape[2] * shape[3]), notes)
    numbers = sorted(labels)
    pixels = [np.array(plane) for plane in read_planes(channel, numbers)]

    volume, z = split_plane_name(bare_name(path))
    group = str(path if is_stack else path.parent / volume.casefold())
    if origin:
        group, z = origin.volume, origin.plane
    if origin and origin.pixels == checksum(pixels[0].tobytes()):
        intensity = origin.intensity
    else:
        intensity = measure(channel)
    return [
        AnnotatedPlane(
            f"{path.name} plane {number}" if is_stack else path.name,
            plane,
            labels[number],
            intensity,
            group,
            number if is_stack else z or 0,
            image.info.voxel_size_um,
        )
        for number, plane in zip(numbers, pixels, strict=True)
    ]


def _read_labels(
    pairing: Pairing, image: Image, max_planes: int, notes: list[str]
) -> dict[int, np.ndarray]:
    shape = image.info.shape
    labels: dict[int, np.ndarray] = {}
    sources: dict[int, Path] = {}
    for path in pairing.annotations:
        read = _read_outlined if is_outlines(path) else _read_marked
        planes, drawn = read(path, image, notes)
        if planes and pairing.negative:
            raise VolprocError(
                f"{path} marks objects in {pairing.image}, which is among the negatives. "
                "Move both out of that folder, or remove the annotation."
            )
        if not planes and not pairing.negative:
            if count_planes(shape) > 1:
                raise VolprocError(
                    f"{path} holds no object at all, so no plane of {pairing.image} is annotated. "
                    "Outline some, or move the stack to a folder named negatives."
                )
            notes.append(f"{path} holds no object, so all of its image counts as background.")
            planes, drawn = [0], [np.zeros(shape[2:], np.int32)]
        _check_room(len(labels) + len(planes), max_planes, pairing.image)
        for plane, plane_labels in zip(planes, drawn, strict=True):
            if sources.setdefault(plane, path) != path:
                raise VolprocError(
                    f"Both {sources[plane]} and {path} annotate {pairing.image}. Keep one of them."
                )
            labels[plane] = plane_labels
    if pairing.negative:
        planes = spread_indices(count_planes(shape), MAX_NEGATIVE_PLANES)
        _check_room(len(planes), max_planes, pairing.image)
        return {plane: np.zeros(shape[2:], np.int32) for plane in planes}
    return labels


def _read_outlined(
    path: Path, image: Image, notes: list[str]
) -> tuple[list[int], Iterable[np.ndarray]]:
    same_name = bare_name(path).casefold() == bare_name(Path(image.name)).casefold()
    named_plane = None if same_name else split_plane_name(bare_name(path))[1]
    outlines = read_outlines(path, image.info.shape, image.info.imagej_channels, named_plane)
    if outlines.notes and not outlines.count:
        raise VolprocError(f"{' '.join(outlines.notes)} None is left for {image.name}.")
    notes += outlines.notes
    return outlines.planes, map(outlines.labels, outlines.planes)


def _read_marked(
    path: Path, image: Image, notes: list[str]
) -> tuple[list[int], Iterable[np.ndarray]]:
    mask = open_image(path)
    check_same_size(mask, image)
    marks = read_marks(mask)
    if marks.background:
        notes.append(f"{path}: its commoner value, {marks.background:g}, is the background.")

    def drawn() -> Iterable[np.ndarray]:
        speck_px = 0
        for labels in marks.labels(marks.planes):
            speck_px += int(np.count_nonzero(labels == SPECK))
            yield renumber(labels)
        if speck_px:
            notes.append(f"{path}: left out {speck_px} px in specks of up to {MAX_SPECK_PX} px.")

    return marks.planes, drawn()


def check_same_size(first: Image, second: Image) -> None:
    """Refuse two images that differ in their planes' size or number."""
    sizes = [
        f"{shape[3]}×{shape[2]} px" + (f" × {planes} planes" if planes > 1 else "")
        for shape in (first.info.shape, second.info.shape)
        for planes in [count_planes(shape)]
    ]
    if sizes[0] != sizes[1]:
        raise VolprocError(
            f"{first.name} is {sizes[0]}, and {second.name} is {sizes[1]}. "
            "They must be the same size: check that they belong together."
        )


def _check_room(planes: int, max_planes: int, image: Path) -> None:
    if planes > max_planes:
        raise VolprocError(
            f"With {image}, the annotated planes pass {MAX_PIXELS:,} pixels, which is all that "
            "training holds in memory. Train on fewer planes, or on crops."
        )


def _regroup(loaded: list[tuple[Pairing, AnnotatedPlane]]) -> list[AnnotatedPlane]:
    """Make each folder a group where several hold objects. Folders that share a volume are one."""
    folders = [
        pairing.image.parent.parent if pairing.negative else pairing.image.parent
        for pairing, _ in loaded
    ]
    planes = [plane for _, plane in loaded]
    groups = [str(folder) for folder in folders]
    first_of_volume: dict[str, int] = {}
    for index, plane in enumerate(planes):
        old, new = groups[index], groups[first_of_volume.setdefault(plane.group, index)]
        if old != new:
            groups = [new if group == old else group for group in groups]
    if len({group for group, plane in zip(groups, planes, strict=True) if plane.labels.any()}) < 2:
        return planes
    return [replace(plane, group=group) for group, plane in zip(groups, planes, strict=True)]
