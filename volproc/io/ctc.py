"""Labelled frames, as Cell Tracking Challenge folders or as stacks.

A sequence `01/t000.tif` has its gold truth in `01_GT/SEG/man_seg000.tif` (a few outlines) and
`01_GT/TRA/man_track000.tif` (a marker in every cell), its silver truth in `01_ST/SEG`, and a
result in `01_RES/mask000.tif`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volproc.errors import VolprocError
from volproc.io.masks import Marks
from volproc.io.sources import read_whole

Key = tuple[int, int | None]
"""A frame's number, and the plane if only one plane of the frame is labelled."""


class LabelFrames(ABC):
    name: str
    keys: list[Key]
    """In ascending order."""

    @abstractmethod
    def read(self, keys: Sequence[Key]) -> Iterator[np.ndarray]:
        """Give each frame's (z, y, x) labels."""


class LabelFiles(LabelFrames):
    def __init__(self, files: dict[Key, Path]) -> None:
        self.files, self.keys = files, list(files)
        self.name = str(files[self.keys[0]].parent)

    def read(self, keys: Sequence[Key]) -> Iterator[np.ndarray]:
        for key in keys:
            pixels = read_whole(self.files[key]).pixels
            if (
                len(pixels) > 1
                or pixels.min() < 0
                or (pixels.dtype.kind == "f" and (pixels % 1).any())
            ):
                raise VolprocError(
                    f"{self.files[key]} is no label image. Save it with one channel, and the "
                    "cells numbered from 1 on a background of 0."
                )
            labels = pixels.reshape(-1, *pixels.shape[-2:])
            yield labels.astype(np.int64) if labels.dtype.kind == "f" else labels


class LabelStack(LabelFrames):
    """A label image or a mask. Its planes are its frames if it has no time axis."""

    def __init__(self, marks: Marks) -> None:
        self.name, self._marks = marks.image.name, marks
        count, self._depth = frames_and_depth(marks.image.info.shape)
        self.keys = [(frame, None) for frame in range(count)]

    def read(self, keys: Sequence[Key]) -> Iterator[np.ndarray]:
        depth = self._depth
        wanted = (frame * depth + z for frame, _ in keys for z in range(depth))
        planes = self._marks.labels(wanted, find_specks=False)
        return (np.stack([next(planes) for _ in range(depth)]) for _ in keys)


def frames_and_depth(shape: Sequence[int]) -> tuple[int, int]:
    """How many frames a (t, z, y, x) image has, and how many planes each."""
    return (shape[0], shape[1]) if shape[0] > 1 else (shape[1], 1)


def numbered_files(folder: Path, prefix: str) -> dict[Key, Path]:
    """The TIFFs named PREFIX012 or PREFIX_012_003, by frame and plane."""
    pattern = re.compile(rf"{prefix}_?(\d+)(?:_(\d+))?\.tiff?", re.IGNORECASE)
    files: dict[Key, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if found := pattern.fullmatch(path.name):
            key = (int(found[1]), int(found[2]) if found[2] else None)
            if files.setdefault(key, path) != path:
                raise VolprocError(
                    f"{files[key]} and {path.name} have the same number. Move one of them away."
                )
    return dict(sorted(files.items(), key=lambda item: (item[0][0], item[0][1] or 0)))


def label_files(folder: Path, prefix: str) -> LabelFiles | None:
    files = numbered_files(folder, prefix)
    return LabelFiles(files) if files else None


@dataclass(frozen=True)
class Truth:
    outlines: LabelFrames | None
    markers: LabelFrames | None

    def __bool__(self) -> bool:
        return bool(self.outlines or self.markers)


def truth_in(folder: Path) -> Truth:
    """The truth in a folder such as 01_GT, 01_ST, or the SEG or TRA inside one."""
    return Truth(
        label_files(_child(folder, "SEG"), "man_seg") or label_files(folder, "man_seg"),
        label_files(_child(folder, "TRA"), "man_track") or label_files(folder, "man_track"),
    )


def truth_beside(sequence: Path, kind: str) -> Truth:
    """The "GT" (gold) or "ST" (silver) truth of a sequence's folder."""
    sequence = sequence.absolute()
    return truth_in(_child(sequence.parent, f"{sequence.name}_{kind}"))


def mask_name(frame: int, count: int) -> str:
    """
    >>> mask_name(7, 1000), mask_name(7, 1001)
    ('mask007.tif', 'mask0007.tif')
    """
    return f"mask{frame:0{max(len(str(count - 1)), 3)}}.tif"


def _child(folder: Path, name: str) -> Path:
    """In any letter case."""
    children = sorted(folder.iterdir()) if folder.is_dir() else ()
    return next((path for path in children if path.name.upper() == name.upper()), folder / name)
