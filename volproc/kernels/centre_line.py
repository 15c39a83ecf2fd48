"""The centre line of a tube. Points are (z, y, x), in micrometres from the volume's corner."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.interpolate import make_interp_spline
from scipy.signal import savgol_filter
from scipy.spatial import cKDTree
from skimage.graph import MCP_Geometric

from volproc.kernels.morphology import fill_planes

_POINTS = 400
_ROUGH_CELLS = 30_000
_TRIM_RADII = (1.0, 1.0, 0.7, 0.5, 0.5)
"""What is left off each end in each round. It can be less once sections lie square to the tube."""
_SECTION_PX = 61
_AHEAD_STEPS = 64
_MAX_TRIMMED_SHARE = 0.3
_IN_PLANE = np.pad(np.ones((1, 3, 3), bool), [(1, 1), (0, 0), (0, 0)])


@dataclass(frozen=True)
class Line:
    """Evenly spaced points."""

    points: np.ndarray

    @classmethod
    def through(cls, points: np.ndarray, count: int = _POINTS) -> Line:
        """Space points evenly along straight steps between the given ones."""
        along = _distances(points)
        wanted = np.linspace(0, along[-1], count)
        return cls(np.column_stack([np.interp(wanted, along, axis) for axis in points.T]))

    @classmethod
    def spline(cls, points: np.ndarray) -> Line:
        """A smooth curve through distinct points.

        >>> round(Line.spline(np.array([[0, 0, 0], [0, 3, 4]])).length_um, 6)
        5.0
        """
        along = _distances(points)
        curve = make_interp_spline(along, points, k=min(len(points) - 1, 3))
        return cls.through(curve(np.linspace(0, along[-1], 10 * _POINTS)))

    @cached_property
    def along_um(self) -> np.ndarray:
        return _distances(self.points)

    @property
    def length_um(self) -> float:
        return float(self.along_um[-1])

    @cached_property
    def frames(self) -> np.ndarray:
        """(3, points, 3): unit vectors along the line, across it, and up from it."""
        forward = _unit(np.gradient(self.points, axis=0, edge_order=2))
        up = np.array([1.0, 0, 0])
        if np.abs(forward[:, 0]).max() > 0.9:  # it runs along z somewhere
            up = np.linalg.svd(forward, full_matrices=False)[2][-1]
        across = _unit(np.cross(forward, up + 1e-6))
        return np.stack([forward, across, np.cross(across, forward)])

    def reversed(self) -> Line:
        return Line(self.points[::-1])

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distances along the line, which run on past its ends, and from it."""
        nearest = cKDTree(self.points).query(points)[1]
        offsets, forward = points - self.points[nearest], self.frames[0][nearest]
        ahead = np.einsum("ij,ij->i", offsets, forward)
        away = np.linalg.norm(offsets - ahead[:, None] * forward, axis=1)
        return self.along_um[nearest] + ahead, away

    def sections(self, across_um: np.ndarray, up_um: np.ndarray, part: slice) -> np.ndarray:
        """(points, across, up, 3): grids square to the line, at some of its points."""
        _, across, up = self.frames[:, part, None, None]
        offsets = across * across_um[:, None, None] + up * up_um[:, None]
        return self.points[part, None, None] + offsets


@dataclass(frozen=True)
class Solid:
    """A mask on a grid of cells. The last cells may reach past the volume's extent."""

    mask: np.ndarray
    cell_um: np.ndarray
    extent_um: np.ndarray

    def within(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(((points >= 0) & (points <= self.extent_um)).all(axis=-1))

    def interpolate(self, values: np.ndarray, points: np.ndarray) -> np.ndarray:
        cells = np.moveaxis(points / self.cell_um - 0.5, -1, 0)
        return ndimage.map_coordinates(values, cells, np.float32, order=1, mode="nearest")

    def holds(self, points: np.ndarray) -> np.ndarray:
        return (self.interpolate(self.mask.view(np.uint8), points) > 0.5) & self.within(points)

    @cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the volume of each cell of the mask, in raster order."""
        corners = np.argwhere(self.mask) * self.cell_um
        sides = (self.extent_um - corners).clip(0, self.cell_um)
        return corners + sides / 2, sides.prod(axis=1)


def find_centre_line(solid: Solid) -> Line:
    """Pass a smooth line through the centroids of the sections, from one end face to the other."""
    line, radius_um = _rough_line(solid)
    for trim_radii in _TRIM_RADII:
        count = int(np.clip(3 * line.length_um / radius_um, 24, 300))
        centres, areas, cut, radius_um = _measure_sections(
            solid, Line.through(line.points, count), radius_um
        )
        step_um = line.length_um / count
        # Near an end, sections are not whole, and their centroids leave the axis.
        partial = (areas == 0) | (cut & (areas < 0.95 * np.median(areas)))
        first, last = (
            min(
                max(round(trim_radii * radius_um / step_um), end.argmin() + 1),
                int(_MAX_TRIMMED_SHARE * count),
            )
            for end in (partial, partial[::-1])
        )
        whole = Line.through(centres[first:-last], count - first - last).points
        window = min(max(round(4 * radius_um / step_um), 7), len(whole))
        middle = Line(
            savgol_filter(whole, window - 1 + window % 2, 3 if window > 12 else 2, axis=0)
        )
        start, end = (_end_point(solid, way, radius_um) for way in (middle.reversed(), middle))
        line = Line.through(np.vstack([start, middle.points, end]))
    return line


def _rough_line(solid: Solid) -> tuple[Line, float]:
    """The centroids of slices between the two points that are farthest apart within the tube."""
    side_um = (solid.mask.sum() * solid.cell_um.prod() / _ROUGH_CELLS) ** (1 / 3)
    steps = np.maximum(np.round(side_um / solid.cell_um), 1).astype(int)
    mask = solid.mask
    for axis, step in enumerate(steps):
        mask = np.logical_or.reduceat(mask, np.arange(0, mask.shape[axis], step), axis)
    cell_um, cells = solid.cell_um * steps, np.argwhere(mask)
    paths = MCP_Geometric(np.where(mask, 1.0, np.inf), sampling=tuple(cell_um))
    distances = [np.zeros(len(cells))]
    for _ in range(3):
        distances.append(paths.find_costs([tuple(cells[distances[-1].argmax()])])[0][mask])
    position_um, span_um = (distances[-1] - distances[-2]) / 2, distances[-1].max()
    radius_um = np.sqrt(solid.mask.sum() * solid.cell_um.prod() / span_um / np.pi)
    slices = ((position_um - position_um.min()) / min(radius_um, span_um / 8)).astype(int)
    centroids = [
        (cells[slices == index].mean(axis=0) + 0.5) * cell_um for index in np.unique(slices)
    ]
    points = Line.through(np.array(centroids[1:-1] if len(centroids) > 4 else centroids)).points
    sigma = _POINTS * min(radius_um / span_um, 0.1)
    return Line.through(ndimage.gaussian_filter1d(points, sigma, 0, mode="nearest")), radius_um


def _measure_sections(
    solid: Solid, line: Line, radius_um: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Each section's centroid, area and whether the volume cuts it, and their usual half-width."""
    offsets = np.linspace(-2.5, 2.5, _SECTION_PX) * radius_um
    grids = line.sections(offsets, offsets, slice(None))
    pieces, _ = ndimage.label(fill_planes(solid.holds(grids), 0), _IN_PLANE)
    off_centre = np.hypot(offsets[:, None], offsets)
    centres, areas = line.points.copy(), np.zeros(len(grids))
    cut, half_widths = np.zeros(len(grids), bool), []
    for index, (grid, section) in enumerate(zip(grids, pieces, strict=True)):
        if section.any():  # the tube may cross the plane again, further out
            own = section == section[section > 0][off_centre[section > 0].argmin()]
            centres[index], areas[index] = grid[own].mean(axis=0), own.sum()
            cut[index] = not solid.within(grid[ndimage.binary_dilation(own)]).all()
            spread = np.linalg.norm(grid[own] - centres[index], 2) / np.sqrt(own.sum())
            half_widths.append(2 * spread)
    return centres, areas, cut, max(float(np.median(half_widths or radius_um)), solid.cell_um.min())


def _end_point(solid: Solid, line: Line, radius_um: float) -> np.ndarray:
    """Where the middle of the tube ends, straight ahead of the line's last point."""
    offsets = np.linspace(-1.5, 1.5, 25) * radius_um
    section = line.sections(offsets, offsets, slice(-1, None))
    forward, step_um = line.frames[0][-1], solid.cell_um.min() / 4
    steps = (np.arange(_AHEAD_STEPS)[:, None, None, None] + 0.5) * step_um * forward
    middles = np.ones((0, 5, 5), bool)
    while middles.all(axis=0).mean() > 0.3:
        ahead = solid.holds(section + len(middles) * step_um * forward + steps)
        middles = np.concatenate([middles, fill_planes(ahead, 0)[:, 10:15, 10:15]])
    reaches = np.logical_and.accumulate(middles).sum(axis=0)
    return line.points[-1] + forward * step_um * max(np.median(reaches), 1)


def _distances(points: np.ndarray) -> np.ndarray:
    return np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
