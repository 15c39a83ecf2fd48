"""ImageJ outlines: reads ROI zips and .roi files as label planes.

Planes are numbered from 0 as ImageJ orders them: `t * depth + z`, which is z in a plain stack.
"""

import io
import os
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from roifile import ImagejRoi

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.io.roi_shapes import rings_of
from volproc.kernels.outlines import fill_rings, ring_bounds

ROI_SUFFIXES = (".zip", ".roi")
MAX_UNPACKED_BYTES = 2**30
MAX_NESTING = 2
_NAME_WITH_PLANE = re.compile(r"(\d{4,})-\d{4,}-\d{4,}(-\d+)?")  # the ROI Manager's plane-y-x
_UNREADABLE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError)


@dataclass(frozen=True)
class Outlines:
    """The outlines of one file, placed on an image."""

    pieces: dict[int, list[tuple[Box, np.ndarray]]]
    """For each plane that has outlines, their (y, x) boxes and masks, the largest first."""
    plane_shape: Shape
    in_file: int
    """How many outlines the file holds, with those that were left out."""
    notes: tuple[str, ...]
    """What the user should be told: outlines that were clipped or left out."""

    @property
    def planes(self) -> list[int]:
        return sorted(self.pieces)

    @property
    def count(self) -> int:
        return sum(map(len, self.pieces.values()))

    def labels(self, plane: int, box: Box | None = None) -> np.ndarray:
        """Draw a plane, or a (y, x) box of it, with ids from 1. The smaller wins an overlap."""
        box = box or Box.of(self.plane_shape)
        labels = np.zeros(box.shape, np.int32)
        for label, (place, mask) in enumerate(self.pieces.get(plane, ()), start=1):
            if (shared := place & box).size:
                labels[shared.slices_in(box)][mask[shared.slices_in(place)]] = label
        return labels


def read_outlines(
    path: str | os.PathLike[str],
    shape: Shape | None = None,
    channels: int = 1,
    default_plane: int | None = None,
) -> Outlines:
    """Read outlines onto an image of `shape`: (y, x), (z, y, x) or (t, z, y, x).

    `channels` is the number that ImageJ interleaves with the planes, so 1 for RGB. Without
    `shape`, the image is as large as the outlines need. Outlines that state no plane are on
    `default_plane`, which a stack needs for them.
    """
    path = Path(path)
    rois, notes = _read_rois(path)
    areas = [(roi, rings) for roi in rois if (rings := rings_of(roi, path))]
    if len(areas) < len(rois):
        notes.append(
            f"{path}: left out {len(rois) - len(areas)} points, lines or texts, which enclose "
            "nothing. Draw outlines with the freehand, polygon, oval or rectangle selection."
        )
    planes = _planes_of([roi for roi, _ in areas], shape, channels, default_plane, path)
    bounds = [ring_bounds(rings) for _, rings in areas]
    extent = np.max([(1, 1), *(box.stop for box in bounds)], axis=0).tolist()
    plane_shape = tuple(shape[-2:] if shape else extent)

    distinct: dict[tuple[int, Box, bytes], np.ndarray] = {}
    clipped = empty = 0
    for plane, whole, (_, rings) in zip(planes, bounds, areas, strict=True):
        box = whole.clip(plane_shape)
        mask = fill_rings(rings, box)
        if mask.any():
            clipped += box != whole
            distinct[plane, box, np.packbits(mask).tobytes()] = mask
        else:
            empty += 1
    size = f"the {plane_shape[1]}×{plane_shape[0]} px image"
    for count, what in [
        (clipped, f"leave {size}, and were clipped"),
        (empty, f"hold no pixel of {size}, and were left out"),
        (len(areas) - empty - len(distinct), "repeat another exactly, and were left out"),
    ]:
        if count:
            notes.append(f"{path}: {count} of {len(areas)} outlines {what}.")
    pieces: dict[int, list[tuple[Box, np.ndarray]]] = {}
    for (plane, box, _), mask in sorted(distinct.items(), key=lambda item: -item[1].sum()):
        pieces.setdefault(plane, []).append((box, mask))
    return Outlines(pieces, plane_shape, len(areas), tuple(notes))


def read_areas(
    path: Path, depth: int, channels: int
) -> list[tuple[str, int | None, list[np.ndarray]]]:
    """The name, the plane if it states one, and the rings of each outline that encloses an area."""
    areas = [(roi, rings_of(roi, path)) for roi in _read_rois(path)[0]]
    return [(roi.name, _plane_of(roi, depth, channels), rings) for roi, rings in areas if rings]


def _read_rois(path: Path) -> tuple[list[ImagejRoi], list[str]]:
    if not path.is_file():
        raise VolprocError(f"There is no file of outlines at {path}. Check the path.")
    try:
        if path.suffix.lower() == ".roi":
            return [_decode(path.read_bytes(), path.name)], []
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive, path, MAX_NESTING)
    except (*_UNREADABLE, ValueError, TypeError, RuntimeError) as error:
        raise VolprocError(
            f"Cannot read the outlines in {path}: {error}. "
            "Save them again from ImageJ's ROI Manager (More > Save)."
        ) from error


def _read_archive(
    archive: zipfile.ZipFile, path: Path, nesting: int
) -> tuple[list[ImagejRoi], list[str]]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
    ]
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise ValueError(f"they unpack to over {MAX_UNPACKED_BYTES >> 30} GiB")
    inner, own = (
        [member for member in members if member.filename.lower().endswith(suffix)]
        for suffix in ROI_SUFFIXES
    )
    if own or not members:
        # As in ImageJ. A zip that was dropped in beside outlines belongs to another image.
        notes = [f"{path}: left out {member.filename}, a zip inside it." for member in inner]
        return [_decode(archive.read(member), member.filename) for member in own], notes
    if len(inner) != 1 or not nesting:
        raise ValueError(f"it holds {len(members)} files, and none is a .roi file")
    with zipfile.ZipFile(io.BytesIO(archive.read(inner[0]))) as wrapped:
        return _read_archive(wrapped, path, nesting - 1)


def _decode(data: bytes, filename: str) -> ImagejRoi:
    roi = ImagejRoi.frombytes(data)
    roi.name = roi.name or PurePosixPath(filename).stem
    return roi


def _planes_of(
    rois: list[ImagejRoi], shape: Shape | None, channels: int, default: int | None, path: Path
) -> list[int]:
    frames, depth = (1, 1, *(shape or ())[:-2])[-2:]
    stated = [_plane_of(roi, depth, channels) for roi in rois]
    stated = [default if plane is None else plane for plane in stated]
    known = [plane for plane in stated if plane is not None]
    if shape and frames * depth == 1 and len(set(known)) <= 1:
        return [0] * len(rois)  # one plane, perhaps taken from the stack that was outlined
    if shape and max(known, default=0) >= frames * depth:
        raise VolprocError(
            f"{path} has outlines on plane {max(known) + 1}, and its image has {frames * depth}. "
            "Give it the stack that it was drawn on."
        )
    if len(known) < len(rois) and (shape or known):
        raise VolprocError(
            f"{len(rois) - len(known)} of the {len(rois)} outlines in {path} do not say which "
            "plane of the stack they are on. Set their position in ImageJ's ROI Manager "
            "(Properties), or save each outlined plane as an image with its own zip."
        )
    return [plane or 0 for plane in stated]


def _plane_of(roi: ImagejRoi, depth: int, channels: int) -> int | None:
    if roi.z_position > 0 or (roi.t_position > 0 and depth == 1):
        return max(roi.t_position - 1, 0) * depth + max(roi.z_position - 1, 0)
    named = _NAME_WITH_PLANE.fullmatch(roi.name)
    position = roi.position if roi.position > 0 else int(named[1]) if named else 0
    return (position - 1) // channels if position else None
