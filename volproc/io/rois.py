"""ImageJ outlines: ROI zips and .roi files, to and from label planes.

Planes are numbered from 0 as ImageJ orders them: `t * depth + z`, which is z in a plain stack.
"""

import io
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi
from scipy import ndimage

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.kernels.outlines import fill_rings, ring_bounds, trace_rings

ROI_SUFFIXES = (".zip", ".roi")
MAX_UNPACKED_BYTES = 2**30
MAX_NESTING = 2
MAX_COORDINATE_PX = 60_535  # what the format's 16 bits hold

_POLYGONS = (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
_NAME_WITH_PLANE = re.compile(r"(\d{4,})-\d{4,}-\d{4,}(-\d+)?")  # the ROI Manager's plane-y-x
_MOVE, _LINE, _CLOSE = 0, 1, 4  # steps of a Java path; 2 and 3 are Bézier curves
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
    areas = [(roi, rings) for roi in rois if (rings := _rings_of(roi, path))]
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
    areas = [(roi, _rings_of(roi, path)) for roi in _read_rois(path)[0]]
    return [(roi.name, _plane_of(roi, depth, channels), rings) for roi, rings in areas if rings]


def write_outlines(
    path: str | os.PathLike[str], planes: Iterable[tuple[int | None, np.ndarray]]
) -> int:
    """Write (plane, labels) pairs as a ROI zip, an outline for each id, and count the outlines.

    A plane of None ties its outlines to no plane. Outlines follow pixel edges, so they read back
    to the same pixels, and are named by their id. The file appears only when it is complete.
    """
    path = Path(path)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for plane, labels in planes:
                for roi in _trace(labels, plane):
                    undated = zipfile.ZipInfo(f"{roi.name}.roi")  # the same bytes every time
                    archive.writestr(undated, roi.tobytes(), zipfile.ZIP_DEFLATED)
            count = len(archive.namelist())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return count


def _trace(labels: np.ndarray, plane: int | None) -> Iterator[ImagejRoi]:
    if max(labels.shape) > MAX_COORDINATE_PX:
        raise VolprocError(
            f"ImageJ outlines reach {MAX_COORDINATE_PX} px at most, and these planes are "
            f"{labels.shape[1]}×{labels.shape[0]} px. Export a label image instead."
        )
    covered = labels != 0
    ids, ranks = np.unique(labels[covered], return_inverse=True)
    ranked = np.zeros(labels.shape, np.int32)  # ids may be huge, and find_objects lists them all
    ranked[covered] = ranks + 1
    for rank, (rows, columns) in enumerate(ndimage.find_objects(ranked), start=1):
        corner = np.array([columns.start, rows.start], np.int32)
        rings = trace_rings(ranked[rows, columns] == rank)
        roi = ImagejRoi(top=rows.start, left=columns.start, bottom=rows.stop, right=columns.stop)
        roi.name = f"object{int(ids[rank - 1])}"
        if plane is not None:
            roi.name += f"_plane{plane + 1}"
            roi.position = plane + 1
        if len(rings) == 1:
            roi.roitype = ROI_TYPE.TRACED
            roi.integer_coordinates, roi.n_coordinates = rings[0], len(rings[0])
        else:
            roi.roitype = ROI_TYPE.RECT  # how the format marks a composite
            roi.multi_coordinates = np.concatenate([_path_of(ring + corner) for ring in rings])
            roi.shape_roi_size = len(roi.multi_coordinates)
        yield roi


def _path_of(ring: np.ndarray) -> np.ndarray:
    steps = np.column_stack([np.full(len(ring), _LINE), ring])
    steps[0, 0] = _MOVE
    return np.append(steps, _CLOSE).astype(np.float32)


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


def _rings_of(roi: ImagejRoi, path: Path) -> list[np.ndarray]:
    """The rings that bound an area, or none for a point, a line or a text."""
    rings: list[np.ndarray] = []
    if roi.multi_coordinates is not None:
        rings = _rings_of_path(roi.multi_coordinates)
    elif roi.roitype in _POLYGONS:
        ring = np.asarray(roi.coordinates(), float)
        rings = [_spline(ring) if roi.options & ROI_OPTIONS.SPLINE_FIT else ring]
    elif roi.roitype == ROI_TYPE.OVAL:
        radii = np.array([roi.right - roi.left, roi.bottom - roi.top]) / 2
        angles = np.linspace(0, 2 * np.pi, 720, endpoint=False)
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        rings = [(circle + 1) * radii + [roi.left, roi.top]]
    elif roi.roitype == ROI_TYPE.RECT and roi.subtype == ROI_SUBTYPE.UNDEFINED:
        rings = [np.asarray(roi.coordinates(), float)]
    rings = [ring for ring in rings if len(ring) > 2]
    if not all((np.abs(ring) <= 2 * MAX_COORDINATE_PX).all() for ring in rings):
        raise VolprocError(
            f"The outline {roi.name} in {path} is damaged: it has a point far outside any image. "
            "Delete it in ImageJ's ROI Manager."
        )
    return rings


def _rings_of_path(steps: np.ndarray) -> list[np.ndarray]:
    rings: list[list[np.ndarray]] = [[]]
    at = 0
    while at < len(steps):
        kind = steps[at]
        count = {_MOVE: 1, _LINE: 1, 2: 2, 3: 3}.get(kind, 0)
        points = steps[at + 1 : at + 1 + 2 * count].astype(float)
        at += 1 + 2 * count
        if kind == _MOVE:
            rings.append([])
        if count and at <= len(steps):
            previous = rings[-1][-1:] if count > 1 else []
            rings[-1].extend(_bezier(np.vstack([*previous, points.reshape(-1, 2)])))
    return [np.array(ring) for ring in rings]


def _bezier(controls: np.ndarray) -> np.ndarray:
    along = np.linspace(0, 1, 17)[1:, None]
    points = controls[:, None]
    while len(points) > 1:
        points = points[:-1] * (1 - along) + points[1:] * along
    return points[0]


def _spline(nodes: np.ndarray) -> np.ndarray:
    from scipy.interpolate import CubicSpline

    nodes = nodes[(nodes != np.roll(nodes, 1, axis=0)).any(axis=1)]
    if len(nodes) < 3 or not (np.abs(nodes) <= 2 * MAX_COORDINATE_PX).all():
        return nodes
    closed = np.vstack([nodes, nodes[:1]])
    knots = np.append(0, np.sqrt(np.linalg.norm(np.diff(closed, axis=0), axis=1)).cumsum())
    along = np.linspace(0, knots[-1], 32 * len(nodes), endpoint=False)
    return CubicSpline(knots, closed, bc_type="periodic")(along)
