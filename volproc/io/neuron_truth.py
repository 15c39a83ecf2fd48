"""Annotated neurons: label stacks, ImageJ outlines, or the MIMO authors' ManualAnnotation.json."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Shape
from volproc.io.annotation_files import bare_name, is_annotation, is_outlines
from volproc.io.masks import read_marks
from volproc.io.roi_shapes import MAX_COORDINATE_PX
from volproc.io.rois import read_outlines
from volproc.io.sources import open_image
from volproc.io.stacks import Site, stack_shape
from volproc.kernels.neurons import Neuron

MANUAL_FILE = "ManualAnnotation.json"
MAX_MANUAL_BYTES = 2**29
ReadTruth = Callable[[Shape], list[Neuron]]
"""Reads an annotation, given its stack's (z, y, x) shape."""


def read_neurons(source: Any, shape: Shape) -> list[Neuron]:
    """Read a label stack, a mask or ImageJ outlines, for a (z, y, x) stack."""
    if isinstance(source, str | Path) and is_outlines(Path(source)):
        pieces = read_outlines(source, shape).pieces
        return [Neuron.from_mask(m, z, *box.start) for z in sorted(pieces) for box, m in pieces[z]]
    image = open_image(source)
    if stack_shape(image) != shape:
        own, wanted = (" × ".join(map(str, size)) for size in (stack_shape(image), shape))
        raise VolprocError(f"{image.name} is {own}, and its stack is {wanted}. They must agree.")
    marks = read_marks(image)
    planes = zip(marks.planes, marks.labels(marks.planes), strict=True)
    return [neuron for z, labels in planes for neuron in _neurons_in(labels, z)]


def _neurons_in(labels: np.ndarray, plane: int) -> Iterator[Neuron]:
    for label in np.unique(labels[labels > 0]):
        mask = labels == label
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        yield Neuron.from_mask(mask[top : top + height, left : left + width], plane, top, left)


class _Cell(msgspec.Struct, rename={"plane": "sliceNo"}):
    plane: int
    contour: list[Any]


class _ManualStack(msgspec.Struct, rename={"name": "StackName"}):
    name: str
    cells: list[_Cell]


class TruthFinder:
    """Finds the annotation of each stack. It lists a folder, and parses a JSON file, only once.

    `first_slice` is the `sliceNo` of a stack's first plane.
    """

    def __init__(self, first_slice: int = 0) -> None:
        self._first_slice = first_slice
        self._files: dict[Path, dict[str, list[Path]]] = {}
        self._manuals: dict[Path, dict[tuple[str, str], _ManualStack]] = {}

    def find(self, stack: Site, root: Path) -> ReadTruth | None:
        """Look where the stack would be in a tree at `root`. None if it is not annotated."""
        place = root / stack.name
        files = [
            *self._listed(place.parent).get(bare_name(place).casefold(), ()),
            *self._listed(place).get("roiset", ()),
        ]
        if len(files) > 1:
            raise VolprocError(f"Both {files[0]} and {files[1]} annotate {stack.name}. Keep one.")
        if files:
            return partial(read_neurons, files[0])
        animal = place.parent.parent
        for folder in (animal, animal.parent / f"{animal.name}_annotated"):  # as the authors' tool
            for path in self._listed(folder).get(MANUAL_FILE.casefold(), ()):
                if found := self.in_manual(path, stack):
                    return found
        return None

    def in_manual(self, path: Path, stack: Site) -> ReadTruth | None:
        if path not in self._manuals:
            self._manuals[path] = _read_manual(path)
        # The authors' tool names a stack animal_section_stack, with the spaces taken out.
        whole = f"{stack.animal.rpartition('/')[2]}_{stack.section}_{stack.own_name}"
        for name in (whole, stack.own_name):
            if found := self._manuals[path].get((_plain(stack.section), _plain(name))):
                where = f"{found.name} in {path}"
                return partial(self._draw_all, found.cells, where)
        return None

    def _draw_all(self, cells: list[_Cell], where: str, shape: Shape) -> list[Neuron]:
        return [self._draw(cell, shape, where) for cell in cells]

    def _draw(self, cell: _Cell, shape: Shape, where: str) -> Neuron:
        plane = cell.plane - self._first_slice
        if not 0 <= plane < shape[0]:
            raise VolprocError(
                f"{where} has a cell with sliceNo {cell.plane}, and the stack has {shape[0]} "
                f"planes, counted from {self._first_slice}. If they are counted from "
                f"{1 - self._first_slice}, add --set first_slice={1 - self._first_slice}."
            )
        mask = np.zeros(shape[1:], np.uint8)
        try:
            points = np.array(cell.contour, float).reshape(-1, 2)
        except (ValueError, TypeError):
            points = np.empty((0, 2))
        if len(points) > 2 and (np.abs(points) <= MAX_COORDINATE_PX).all():
            cv2.fillPoly(mask, [points.round().astype(np.int32)], 1)
        if not mask.any():
            raise VolprocError(
                f"{where} has a cell whose contour is not a list of [x, y] points round a part of "
                f"the {shape[2]}×{shape[1]} px image. Correct that cell, or remove it."
            )
        return next(_neurons_in(mask, plane))

    def _listed(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._files:
            self._files[folder] = {}
            for path in sorted(folder.iterdir()) if folder.is_dir() else ():
                is_manual = path.name.casefold() == MANUAL_FILE.casefold()
                if (is_manual or is_annotation(path)) and not path.name.startswith("."):
                    self._files[folder].setdefault(bare_name(path).casefold(), []).append(path)
        return self._files[folder]


def _plain(name: str) -> str:
    return name.replace(" ", "").casefold()


def _read_manual(path: Path) -> dict[tuple[str, str], _ManualStack]:
    try:
        if path.stat().st_size > MAX_MANUAL_BYTES:
            raise ValueError(f"it is over {MAX_MANUAL_BYTES >> 20} MiB")
        content = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
        # Beside the sections there are totals, which are numbers.
        sections = {key: value for key, value in content.items() if isinstance(value, list)}
        listed = msgspec.convert(sections, dict[str, list[_ManualStack]], strict=False)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise VolprocError(
            f"Cannot read {path}: {error}. It should give each section a list of stacks with "
            "StackName and cells, and each cell a sliceNo and a contour."
        ) from error
    stacks: dict[tuple[str, str], _ManualStack] = {}
    for section, entries in listed.items():
        for entry in entries:
            if stacks.setdefault((_plain(section), _plain(entry.name)), entry) is not entry:
                raise VolprocError(f"{path} lists {entry.name} twice in {section}. Keep one.")
    return stacks
