"""OME-TIFF in one file or many. `tiff` passes such files here; a companion file comes directly."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Shape
from volproc.io.formats._tiff_pages import Page, PageStack, file_pages, open_tiff
from volproc.io.series import MAX_PLANES, Series, damaged, reading
from volproc.io.units import to_s, to_um

SUFFIXES = (".ome",)


@dataclass(frozen=True)
class Description:
    """A set's OME-XML, and the file that holds it."""

    path: Path
    root: Element

    @classmethod
    def parse(cls, path: Path, xml: str | bytes) -> Description:
        """Parse a file's XML, or the XML in the file that it refers to."""
        root = ElementTree.fromstring(xml)
        pointer = root.find("{*}BinaryOnly")
        if pointer is None:
            return cls(path, root)
        holder = _beside(path, pointer.attrib["MetadataFile"])
        if not holder.is_file():
            raise _missing(holder, f"holds the metadata of {path.name}")
        with reading(holder):
            return cls(holder, ElementTree.fromstring(read_xml(holder)))

    @property
    def images(self) -> list[Element]:
        return self.root.findall("{*}Image")

    def file_names(self) -> set[str]:
        uuids = self.root.iterfind("{*}Image/{*}Pixels/{*}TiffData/{*}UUID[@FileName]")
        return {PureWindowsPath(uuid.attrib["FileName"]).name for uuid in uuids}


def read_xml(path: Path) -> str | bytes:
    """The OME-XML in a companion file or a TIFF. It is empty if there is none."""
    if path.suffix.lower() in (".ome", ".xml"):
        return path.read_bytes()
    with open_tiff(path) as tiff:
        return tiff.pages.first.description if tiff.pages.first.is_ome else ""


def open_series(path: Path) -> list[Series]:
    return open_described(path, path.read_bytes())


def open_described(path: Path, xml: str | bytes) -> list[Series]:
    description = Description.parse(path, xml)
    # A lone file that was renamed still names itself as it was.
    alone = len(description.file_names()) <= 1 and path.suffix.lower() != ".ome"
    images = [i for i in description.images if i.find("{*}Pixels/{*}MetadataOnly") is None]
    if not images:
        raise damaged(path, "its OME-XML describes no pixels")
    return [_open_image(description, image, path if alone else None) for image in images]


def calibration(image: Element) -> dict[str, Any]:
    """The fields of a `Series` that an OME image states."""
    pixels = _pixels(image)
    return {
        "voxel_size_um": tuple(
            to_um(pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "um"))
            for a in "ZYX"
        ),
        "time_step_s": to_s(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")),
        "channel_names": tuple(
            channel.get("Name") or channel.get("Fluor") or ""
            for channel in pixels.findall("{*}Channel") or image.findall("{*}LogicalChannel")
        ),
    }


def stated_size(image: Element, axis: str) -> int:
    return int(_pixels(image).get(f"Size{axis}", 1))


def _pixels(image: Element) -> Element:
    pixels = image.find("{*}Pixels")
    if pixels is None:
        raise ValueError("its OME-XML has an image with no Pixels element")
    return pixels


def _beside(path: Path, name: str) -> Path:
    return path.with_name(PureWindowsPath(name).name)


def _missing(path: Path, role: str) -> VolprocError:
    return VolprocError(
        f"{path} is missing, and it {role}. Put it back beside the others, under that name."
    )


@dataclass(frozen=True)
class _Planes:
    """The file and the page of each plane."""

    files: tuple[Path, ...]
    table: np.ndarray
    shape: Shape
    dtype: np.dtype

    def __call__(self, plane: int) -> Page:
        file, index = self.table[plane]
        path = self.files[file]
        pages = file_pages(path)
        if index >= len(pages):
            raise damaged(path, f"it has {len(pages)} pages, but its OME-XML lists more")
        page = pages[index]
        if (page.shape, page.dtype) != (self.shape, self.dtype):
            raise VolprocError(
                f"{path} has a plane of {page.shape[2:4]} {page.dtype}, but the others are "
                f"{self.shape[2:4]} {self.dtype}. Replace it with the right file."
            )
        return page

    def check(self) -> None:
        """Parse every file that is not a single plane of the same length as a good one."""
        good_sizes = set()
        for plane, (file, index) in enumerate(self.table.tolist()):
            if index or (size := self.files[file].stat().st_size) not in good_sizes:
                self(plane)
                good_sizes |= set() if index else {size}


def _open_image(description: Description, image: Element, only_file: Path | None) -> Series:
    pixels = _pixels(image)
    entries = pixels.findall("{*}TiffData") or [Element("TiffData")]
    paths = [only_file or _file_of(description, entry) for entry in entries]
    files = tuple(dict.fromkeys(paths))
    for path in files:
        if not path.is_file():
            raise _missing(path, f"is listed in {description.path.name}")
    first = file_pages(paths[0])[int(entries[0].get("IFD", 0))]
    separate, _, height, width, interleaved = first.shape
    sizes = {axis: stated_size(image, axis) for axis in "TCZYX"}
    if (height, width) != (sizes["Y"], sizes["X"]):
        cause = f"its OME-XML says {sizes['Y']} × {sizes['X']} pixels, its pages {height} × {width}"
        raise damaged(paths[0], cause)
    samples = separate * interleaved
    sizes["C"] = max(sizes["C"] // samples, 1)
    order = pixels.get("DimensionOrder", "XYCZT")[:1:-1]
    outer = {axis: sizes[axis] for axis in order}
    table = _plane_table(description.path, entries, paths, outer)
    planes = _Planes(files, table, first.shape, first.dtype)
    planes.check()
    inner = {"S": samples, "Y": height, "X": width}
    axes = order + ("SYX" if separate > 1 else "YXS")
    shape = tuple((outer | inner)[axis] for axis in axes)
    stack = PageStack(shape, first.shape, planes)
    series = Series(
        name=str(only_file or description.path),
        axes=axes,
        shape=shape,
        dtype=first.dtype,
        grain=stack.grain(first.grain),
        read_into=stack,
        files=tuple(dict.fromkeys([description.path, *files])),
        title=_title(image) if len(description.images) > 1 else "",
        rgb=first.rgb,
        **calibration(image),
    )
    return series.squeeze()


def _title(image: Element) -> str:
    stage = image.find("{*}StageLabel")
    return f"{image.get('Name', '')} {'' if stage is None else stage.get('Name', '')}".strip()


def _file_of(description: Description, entry: Element) -> Path:
    uuid = entry.find("{*}UUID[@FileName]")
    if uuid is None:
        return description.path
    named = _beside(description.path, uuid.attrib["FileName"])
    is_itself = uuid.text and uuid.text == description.root.get("UUID")
    return description.path if is_itself and description.path.suffix != ".ome" else named


def _plane_table(
    holder: Path, entries: list[Element], paths: list[Path], outer: dict[str, int]
) -> np.ndarray:
    """A row of (file, page) for each plane, in the order of `outer`."""
    count = math.prod(outer.values())
    if not 0 < count <= MAX_PLANES:
        raise damaged(holder, f"it claims to hold {count:,} planes")
    numbers = {path: number for number, path in enumerate(dict.fromkeys(paths))}
    table = np.full((count, 2), -1, np.int32)
    for entry, path in zip(entries, paths, strict=True):
        first = [int(entry.get(f"First{axis}", 0)) for axis in outer]
        start = int(np.ravel_multi_index(first, tuple(outer.values())))
        stated = entry.get("PlaneCount", entry.get("NumPlanes", "IFD" in entry.attrib))
        rows = table[start : start + (int(stated) or len(file_pages(path)))]
        rows[:, 0] = numbers[path]
        rows[:, 1] = int(entry.get("IFD", 0)) + np.arange(len(rows))
    absent = np.flatnonzero(table[:, 0] < 0)
    if len(absent):
        where = np.unravel_index(absent[0], tuple(outer.values()))
        first_absent = ", ".join(f"{a.lower()}={i}" for a, i in zip(outer, where, strict=True))
        cause = f"it lacks {len(absent):,} of its {count:,} planes, from {first_absent}"
        raise damaged(holder, cause)
    return table
