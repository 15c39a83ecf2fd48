"""The images in one folder: numbered planes, multi-file OME-TIFF sets and files of their own."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Shape
from volproc.io import formats
from volproc.io.formats import ome_tiff, picture, tiff
from volproc.io.names import FileSet, find_sets, natural_key, stem
from volproc.io.series import Entry, Region, Series, cells, reading

Opener = Callable[[Path], list[Series]]

_ANNOTATION = re.compile(r"_truth$", re.IGNORECASE)
# LaVision's XML lists a mosaic's tiles as if they were planes, so its names are believed instead.
_LAVISION = re.compile(r"(\[\d+ x \d+\]|_C\d\d_).*Z\d{4}|xyz-Table Z\d+")
# Stacks are joined only on labels that could not be a sample's: not on "nerve_c1" or "nerve_t2".
_STACK_LABEL = re.compile(r"((^|[^a-z])(ch|chan|channel|time|timepoint|tp|tm)[ _-]?|^t)$")


def image_files(folder: Path) -> list[str]:
    with reading(folder), os.scandir(folder) as entries:
        return image_names(entry.name for entry in entries if not entry.is_dir())


def image_names(names: Iterable[str]) -> list[str]:
    """The names that are of images, and not of hidden files or annotations."""
    return [
        name
        for name in names
        if _suffix(name) in formats.by_suffix()
        and not name.startswith(".")
        and not _ANNOTATION.search(stem(name))
    ]


def _suffix(name: str) -> str:
    return "." + name.rpartition(".")[2].lower()


def scan(folder: Path, names: list[str] | None = None) -> list[Entry]:
    """What a folder holds, found with about one open file for each image.

    A file that cannot be read is still an entry: it is opening the entry that raises.
    """
    names = image_files(folder) if names is None else names
    stackable = {name for name in names if _suffix(name) in tiff.SUFFIXES + picture.SUFFIXES}
    left = set(names)
    entries = []
    for name in sorted(names):
        if _suffix(name) in ome_tiff.SUFFIXES:
            entries += _claim_ome_set(folder / name, left)
    for found in find_sets(stackable & left):
        for name in found.files:
            if name not in left or (len(found.names) == 1 and ".ome." not in name.lower()):
                continue
            if not (claimed := _claim_ome_set(folder / name, left)):
                break
            entries += claimed
    for found in find_sets(stackable & left):
        if len(found.names) > 1 and _is_one_image(folder, found):
            files = tuple(folder / name for name in found.files)
            opener = partial(_open_set, folder, found)
            entries.append(Entry(folder, found.title, opener, files, found.is_tile))
            left -= set(found.files)
    entries += [_file_entry(folder / name) for name in left]
    return sorted(entries, key=lambda entry: natural_key(entry.title))


def without_previews(folder: Path, entries: list[Entry]) -> list[Entry]:
    """Leave out lone pictures, such as a projection, that lie beside one set of planes."""
    sets = [entry for entry in entries if len(entry.files) > 1]
    lone = [entry.path for entry in entries if len(entry.files) == 1]
    if len(sets) != 1 or not 0 < len(lone) < len(sets[0].files):
        return entries
    if not all(_is_plane(path, formats.open_file) for path in lone):
        return entries
    listed = ", ".join(path.name for path in lone[:5])
    _warn_once(f"Left out of {folder}, not being named like its planes: {listed}")
    return sets


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def lavision_set(path: Path) -> list[Entry] | None:
    """The acquisition that a LaVision plane belongs to, as any OME-TIFF stands for its set."""
    if not _LAVISION.search(path.name):
        return None
    start = re.split(r"\[\d+ x|_C\d\d_|xyz-Table", path.name)[0]
    names = [name for name in image_files(path.parent) if name.startswith(start)]
    return scan(path.parent, names) if len(names) > 1 else None


def _file_entry(path: Path) -> Entry:
    return Entry(path, stem(path.name), partial(formats.open_file, path), (path,))


def _description(path: Path) -> ome_tiff.Description | None:
    if _suffix(path.name) not in tiff.SUFFIXES + ome_tiff.SUFFIXES:
        return None
    try:
        with reading(path):
            xml = ome_tiff.read_xml(path)
            return ome_tiff.Description.parse(path, xml) if xml else None
    except VolprocError:
        return None


def _claim_ome_set(path: Path, left: set[str]) -> list[Entry]:
    """If a file's OME-XML lists other files that are here, take them all out of `left`."""
    description = None if _LAVISION.search(path.name) else _description(path)
    if description is None:
        return []
    members = description.file_names() | {description.path.name}
    if path.name not in members or len(members & left) < 2:
        return []
    left -= members
    holder = description.path
    title = stem(holder.name).removesuffix(".companion")
    files = tuple(holder.with_name(name) for name in sorted(members))
    return [Entry(holder, title, partial(formats.open_file, holder), files)]


def _opener(first: Path) -> Opener:
    """How to open one of a set's files without opening the rest."""
    if _suffix(first.name) not in tiff.SUFFIXES:
        return formats.open_file
    description = None if _LAVISION.search(first.name) else _description(first)
    self_contained = description and description.path == first and len(description.file_names()) < 2
    return formats.open_file if self_contained else tiff.open_alone


def _is_plane(path: Path, opener: Opener) -> bool | None:
    """Whether a file is one plane, in any number of channels. None if it cannot be read."""
    try:
        found = opener(path)
    except VolprocError:
        return None
    return len(found) == 1 and found[0].size("TZQ") == 1


def _is_one_image(folder: Path, found: FileSet) -> bool:
    if _suffix(found.files[0]) in picture.SUFFIXES:
        return True
    opener = _opener(folder / found.files[0])
    verdicts = (_is_plane(folder / name, opener) for name in found.files)
    if next((verdict for verdict in verdicts if verdict is not None), False):
        return True
    texts = found.names[0].texts
    return all(_STACK_LABEL.search(texts[field].casefold()) for field in found.fields.values())


@dataclass(frozen=True)
class _Files:
    """Reads an array whose leading axes run over files."""

    paths: tuple[Path, ...]
    counts: Shape
    opener: Opener
    shape: Shape
    dtype: np.dtype

    def open(self, path: Path) -> Series:
        found = self.opener(path)
        series = found[0].squeeze()
        same_type = series.dtype.newbyteorder("=") == self.dtype.newbyteorder("=")
        if len(found) > 1 or series.shape != self.shape or not same_type:
            raise VolprocError(
                f"{path} is {_describe(series.shape, series.dtype)}, but the files beside it are "
                f"{_describe(self.shape, self.dtype)}. Replace it, or move it out of the folder."
            )
        return series

    def __call__(self, region: Region, out: np.ndarray) -> None:
        outer = len(self.counts)
        for index, place in cells(region[:outer]):
            path = self.paths[np.ravel_multi_index(index, self.counts)]
            with reading(path):
                self.open(path).read_into(region[outer:], out[place])


def _describe(shape: Shape, dtype: np.dtype) -> str:
    return f"{' × '.join(map(str, shape))} {dtype.name}"


def _distinct_lengths(paths: tuple[Path, ...]) -> Iterator[Path]:
    """One file of each length. Files of a good one's length are checked when they are read."""
    lengths = set()
    for path in paths:
        with reading(path):
            length = path.stat().st_size
        if length not in lengths:
            lengths.add(length)
            yield path


def _open_set(folder: Path, found: FileSet) -> list[Series]:
    paths = tuple(folder / name for name in found.arrange(folder))
    counts = tuple(len(found.values(axis)) for axis in found.fields)
    opener = _opener(paths[0])
    # The odd one out may be the first, so three files vote on what the planes are like.
    voters = [opener(paths[i])[0].squeeze() for i in (0, len(paths) // 2, -1)]
    kinds = [(series.shape, series.dtype.name) for series in voters]
    inner = voters[kinds.index(max(kinds, key=kinds.count))]
    files = _Files(paths, counts, opener, inner.shape, inner.dtype)
    grains = [files.open(path).grain for path in _distinct_lengths(paths)]
    series = replace(
        inner,
        name=str(folder),
        axes="".join(found.fields) + inner.axes,
        shape=counts + inner.shape,
        grain=(1,) * len(counts) + tuple(map(max, zip(*grains, strict=True))),
        read_into=files,
        files=paths,
        title=found.title,
        channel_names=found.channel_names() or inner.channel_names,
    )
    return [_with_ome_metadata(series, found) if opener is tiff.open_alone else series]


def _with_ome_metadata(series: Series, found: FileSet) -> Series:
    """Add what the OME-XML of a set that was assembled by name says of it."""
    first = series.files[0]
    # Of a LaVision mosaic, only the first tile's first plane has the XML.
    first_tile = first.with_name(
        re.sub(r"\[\d+ x \d+\]", lambda tile: re.sub(r"\d", "0", tile[0]), first.name)
    )
    description = _description(first_tile) or _description(first)
    if description is None or not description.images:
        return series
    image = description.images[0]
    with reading(description.path):
        planes = ome_tiff.stated_size(image, "Z")
        stated = ome_tiff.calibration(image)
    if "Z" in found.fields and series.size("Z") < planes:
        raise VolprocError(
            f"{series.name} has {series.size('Z')} planes, ending with {series.files[-1].name}, "
            f"but {description.path.name} lists {planes}. Copy the rest from the original."
        )
    return replace(series, **stated)
