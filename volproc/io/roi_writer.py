"""Writes label planes as an ImageJ ROI zip."""

import io
import os
import zipfile
from collections.abc import Iterable, Iterator

import numpy as np
from roifile import ROI_TYPE, ImagejRoi
from scipy import ndimage

from volproc.errors import VolprocError
from volproc.io.location import Location
from volproc.io.roi_shapes import CLOSE, LINE, MAX_COORDINATE_PX, MOVE
from volproc.kernels.outlines import renumber, trace_rings


def write_outlines(
    path: str | os.PathLike[str], planes: Iterable[tuple[int | None, np.ndarray]]
) -> int:
    """Write (plane, labels) pairs as a ROI zip, an outline for each id, and count the outlines.

    A plane of None ties its outlines to no plane. Outlines follow pixel edges, so they read back
    to the same pixels, and are named by their id. The file appears only when it is complete.
    """
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for plane, labels in planes:
            for roi in _trace(labels, plane):
                undated = zipfile.ZipInfo(f"{roi.name}.roi")  # the same bytes every time
                archive.writestr(undated, roi.tobytes(), zipfile.ZIP_DEFLATED)
        count = len(archive.namelist())
    Location.of(path).write(file.getvalue())
    return count


def _trace(labels: np.ndarray, plane: int | None) -> Iterator[ImagejRoi]:
    if max(labels.shape) > MAX_COORDINATE_PX:
        raise VolprocError(
            f"ImageJ outlines reach {MAX_COORDINATE_PX} px at most, and these planes are "
            f"{labels.shape[1]}×{labels.shape[0]} px. Export a label image instead."
        )
    ids = np.unique(labels[labels > 0])
    ranked = renumber(labels)  # ids may be huge, and find_objects lists them all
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
    steps = np.column_stack([np.full(len(ring), LINE), ring])
    steps[0, 0] = MOVE
    return np.append(steps, CLOSE).astype(np.float32)
