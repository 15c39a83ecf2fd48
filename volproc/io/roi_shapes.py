"""The rings that bound each kind of ImageJ selection."""

from pathlib import Path

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from volproc.errors import VolprocError

MAX_COORDINATE_PX = 60_535  # what the format's 16 bits hold
MOVE, LINE, CLOSE = 0, 1, 4  # steps of a Java path; 2 and 3 are Bézier curves
_POLYGONS = (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)


def rings_of(roi: ImagejRoi, path: Path) -> list[np.ndarray]:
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
        count = {MOVE: 1, LINE: 1, 2: 2, 3: 3}.get(kind, 0)
        points = steps[at + 1 : at + 1 + 2 * count].astype(float)
        at += 1 + 2 * count
        if kind == MOVE:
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
