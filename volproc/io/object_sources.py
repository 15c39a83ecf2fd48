"""Opens whatever holds objects: a store's result, a label image, a mask, or ImageJ outlines."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import VolprocError, unknown
from volproc.grid import Shape
from volproc.io.annotation_files import bare_name, is_outlines, list_entries
from volproc.io.image import Image
from volproc.io.masks import Marks, read_marks
from volproc.io.omezarr import ZarrImage, is_zarr, open_zarr
from volproc.io.planes import count_planes, split_plane_name
from volproc.io.rois import Outlines, read_outlines
from volproc.io.sources import open_image
from volproc.io.store import IMAGE_JOB, Store, store_holding


@dataclass(frozen=True)
class ObjectSource:
    """Opened, but not yet read: an image, or files of outlines."""

    image: Image | None = None
    files: tuple[Path, ...] = ()
    store: Store | None = None
    """The store whose labels `image` is."""
    computed: bool = False
    """It is a finished volproc result, so an empty plane is known to be empty."""
    may_be_inverted: bool = False

    def marks(self, *, find_planes: bool) -> Marks:
        """Read the image. OME-Zarr labels need no pass of their own, except to find planes."""
        image = self.image
        assert image
        if not find_planes and isinstance(image, ZarrImage) and _is_labels(image):
            return Marks(image, list(range(count_planes(image.info.shape))))
        return read_marks(image, may_be_inverted=self.may_be_inverted)


@dataclass(frozen=True)
class Drawn:
    """The outlines of several files, on the planes of one image."""

    by_plane: dict[int, tuple[Outlines, int]]
    """Each plane's outlines, and the plane's number among them."""
    plane_shape: Shape
    notes: list[str]
    binary = False

    @property
    def planes(self) -> list[int]:
        return sorted(self.by_plane)

    def labels(self, planes: Iterable[int], *, find_specks: bool = True) -> Iterator[np.ndarray]:
        for plane in planes:
            if plane in self.by_plane:
                yield Outlines.labels(*self.by_plane[plane])
            else:
                yield np.zeros(self.plane_shape, np.int32)


def open_objects(source: Any, name: str | None = None, *, strict: bool = True) -> ObjectSource:
    """`name` picks among a store's labels. Unless `strict`, only where it has several."""
    if not isinstance(source, str | os.PathLike):
        return ObjectSource(open_image(source))
    path = Path(source)
    if is_outlines(path):
        return ObjectSource(files=(path,))
    if not is_zarr(source):
        files = tuple(filter(is_outlines, list_entries(path))) if path.is_dir() else ()
        return (
            ObjectSource(files=files)
            if files
            else ObjectSource(open_image(source), may_be_inverted=True)
        )
    store = Store.open(source)
    if owner := store_holding(store.location, "labels"):
        store, name, strict = Store.open(owner), store.location.name, True
        listed = [name]
    else:
        listed = (store.group / "labels").ome().get("labels", [])
    if len(listed) == 1 and (name is None or not strict):
        name = listed[0]
    if name is not None and name in listed:
        labels = open_zarr(store.labels(name).location)
        return ObjectSource(labels, store=store, computed=name in store.finished())
    if listed and name is None:
        raise VolprocError(
            f"{source} holds the labels {', '.join(listed)}. Choose a result with --name, or give "
            f"the path of one, such as {store.labels(listed[0]).location}."
        )
    if listed and name not in store.begun():
        raise unknown(f"result in {source}:", str(name), listed)
    if set(store.begun()) - {IMAGE_JOB}:
        raise VolprocError(
            f"The result {store.choose(name)!r} in {source} has no labels. "
            "Make them with `volproc label`."
        )
    return ObjectSource(open_zarr(source))


def draw_on(files: Sequence[Path], shape: Shape, channels: int = 1) -> Drawn:
    """Place outlines on an image. Those in NAME_z0012.zip that state no plane are on plane 12."""
    named = {path: split_plane_name(bare_name(path))[1] for path in files}
    read = {path: (read_outlines(path, shape, channels, z), 0) for path, z in named.items()}
    return _gather(read, shape)


def draw_alone(first: Sequence[Path], second: Sequence[Path]) -> tuple[Shape, Drawn, Drawn]:
    """Place two sets of outlines that come without an image. Files of one name belong together."""
    single = len(first) == len(second) == 1
    names = {path: "" if single else bare_name(path).casefold() for path in (*first, *second)}
    if not {names[path] for path in first} & {names[path] for path in second}:
        raise VolprocError(
            f"No file of outlines in {first[0].parent} has the name of one in {second[0].parent}. "
            "Give the outlines of one image the same name in both."
        )
    unplaced = [read_outlines(path) for path in names]
    depth = 1 + max(max(outlines.planes, default=0) for outlines in unplaced)
    stack = (depth, *np.max([outlines.plane_shape for outlines in unplaced], axis=0).tolist())
    starts = {name: depth * index for index, name in enumerate(sorted(set(names.values())))}
    shape = (len(starts), *stack)
    one, other = (
        _gather({p: (read_outlines(p, stack, 1, 0), starts[names[p]]) for p in files}, shape)
        for files in (first, second)
    )
    return shape, one, other


def _gather(read: dict[Path, tuple[Outlines, int]], shape: Shape) -> Drawn:
    by_plane: dict[int, tuple[Outlines, int]] = {}
    owners: dict[int, Path] = {}
    notes: list[str] = []
    for path, (outlines, start) in read.items():
        notes += outlines.notes
        for plane in outlines.planes:
            if owners.setdefault(start + plane, path) != path:
                raise VolprocError(
                    f"Both {owners[start + plane]} and {path} outline plane {plane}. "
                    "Give the outlines of one image at a time."
                )
            by_plane[start + plane] = outlines, plane
    return Drawn(by_plane, shape[2:], notes)


def _is_labels(image: ZarrImage) -> bool:
    return image.group is not None and "image-label" in image.group.ome()
