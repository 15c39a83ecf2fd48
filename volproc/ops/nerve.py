"""Finds a nerve's tissue and centre line, and places points in it."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from scipy.spatial import cKDTree

from volproc.engine.job import Job
from volproc.engine.stage import Outcome
from volproc.errors import VolprocError
from volproc.io.location import Location
from volproc.io.named_arrays import encode_arrays, read_arrays
from volproc.io.omezarr import ZarrImage
from volproc.io.regions import Regions
from volproc.io.store import Store
from volproc.kernels.centre_line import Line, Solid, find_centre_line
from volproc.kernels.morphology import grow
from volproc.kernels.tissue import NoNerveError, Tissue, find_tissue
from volproc.ops.coarse import Coarse, read_coarse

Side = Literal["left", "right", "top", "bottom", "first-plane", "last-plane"]
SIDES: tuple[tuple[Side, Side], ...] = (
    ("first-plane", "last-plane"),
    ("top", "bottom"),
    ("left", "right"),
)
_STAGE = "nerve"
_MIN_DIAMETERS = 2
_MIN_SIDE_SHARE = 0.1
_REACH_RADII = 2.0
_Point = Annotated[tuple[float, ...], Meta(min_length=2, max_length=3)]


@dataclass(frozen=True)
class Course:
    """How the tissue and the line are found."""

    head: Side | None = None
    """Which end is the head, as seen in the image. By default the left, top or first one."""
    points: Annotated[tuple[_Point, ...], Meta(min_length=2, max_length=1000)] | None = None
    """The line from the head, as [z, y, x] or [y, x] in voxels, if the automatic one is wrong."""
    max_radius_um: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """Leave out tissue further from the line. With `points`, twice the usual radius by default."""
    tissue_threshold: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None
    """The raw intensity above which a voxel is tissue, in place of the automatic surface."""


@dataclass(frozen=True)
class Nerve:
    solid: Solid
    line: Line
    allowed: np.ndarray
    """The cells in the region that was asked for."""
    along_um: np.ndarray
    """Of each cell of the solid, in raster order."""
    backgrounds: np.ndarray
    reach_um: np.ndarray
    """How far the tissue reaches across and up from the line."""
    left_out_share: float

    @classmethod
    def read(cls, store: Store, name: str) -> Nerve:
        arrays = read_arrays(_file(store, name))
        rest = arrays["nerve"]
        share = rest.pop("left_out_share").item()
        return cls(Solid(**arrays["solid"]), Line(rest.pop("points")), **rest, left_out_share=share)

    def encode(self) -> bytes:
        names = ("allowed", "along_um", "backgrounds", "reach_um", "left_out_share")
        rest = {name: np.asarray(getattr(self, name)) for name in names}
        return encode_arrays(solid=asdict(self.solid), nerve=rest | {"points": self.line.points})

    @cached_property
    def near(self) -> Solid:
        """The tissue and one cell round it."""
        return replace(self.solid, mask=grow(self.solid.mask, 1) & self.allowed)

    def depths_um(self, points: np.ndarray) -> np.ndarray:
        """Below the surface. Where the volume or the region cuts the nerve, there is none."""
        cell_um, inner = self.solid.cell_um, self.solid.mask | ~self.allowed
        if inner.all() or not len(points):
            return np.full(len(points), np.nan)
        just_outside = (np.argwhere(grow(inner, 1) & ~inner) + 0.5) * cell_um
        depths_um = np.maximum(cKDTree(just_outside).query(points)[0] - cell_um.min() / 2, 0)
        return depths_um * self.solid.holds(points)

    def head(self) -> Side:
        span = self.line.points[-1] - self.line.points[0]
        axis = int(np.abs(span).argmax())
        return SIDES[axis][int(span[axis] < 0)]


def _file(store: Store, name: str) -> Location:
    return store.work(name) / _STAGE / "data" / "nerve"


def find_nerve(
    job: Job,
    image: ZarrImage,
    channel: int | None,
    course: Course,
    regions: Regions | None,
    fingerprint: str,
) -> Nerve:
    """Look in one channel or, if that is None, in the sum of all."""

    def find() -> Outcome:
        try:
            nerve = _find(read_coarse(image, job.engine.gather), image, channel, course, regions)
        except NoNerveError as reason:
            raise VolprocError(
                f"Found no nerve in {image.name}: {reason}. Check --channel and --voxel-size, or "
                "show where it is with --region, --set tissue_threshold=T or --set points=..."
            ) from reason
        return Outcome({_file(job.store, job.name).url: nerve.encode()})

    job.run_here(_STAGE, fingerprint, find)
    return Nerve.read(job.store, job.name)


def _find(
    coarse: Coarse, image: ZarrImage, channel: int | None, course: Course, regions: Regions | None
) -> Nerve:
    values = coarse.channels.sum(axis=0) if channel is None else coarse.channels[channel]
    shape, voxel_um = np.array(image.info.shape[1:]), np.array(image.info.voxel_size_um)
    allowed = np.ones(values.shape, bool)
    if regions is not None:
        axes = zip(values.shape, coarse.factors, shape, strict=True)
        allowed = regions.inside(
            [
                ((np.arange(n) + 0.5) * factor).astype(int).clip(max=size - 1)
                for n, factor, size in axes
            ]
        )
    solid = Solid(allowed, coarse.factors * voxel_um, shape * voxel_um)
    seeds = None if course.points is None else _seeds(course.points, voxel_um, solid)
    tissue = find_tissue(values, allowed, course.tissue_threshold, seeds)
    solid = replace(solid, mask=tissue.mask)
    if course.points is None:
        line = _oriented(find_centre_line(solid), course.head)
    else:
        line = Line.spline(np.array([_in_um(point, voxel_um, solid) for point in course.points]))
    centres, volumes_um3 = solid.cells
    along_um, away_um = line.locate(centres)
    kept = away_um <= (course.max_radius_um or math.inf)
    if course.points is not None:
        kept &= (along_um >= 0) & (along_um <= line.length_um)
        if course.max_radius_um is None and kept.any():
            kept &= away_um <= _REACH_RADII * _usual_radius_um(along_um[kept], away_um[kept])
    diameter_um = 2 * math.sqrt(volumes_um3[kept].sum() / line.length_um / math.pi)
    if not kept.any():
        raise NoNerveError("there is no tissue near the line")
    if course.points is None and line.length_um < _MIN_DIAMETERS * diameter_um:
        raise NoNerveError(
            f"its tissue is {line.length_um:.0f} µm long and {diameter_um:.0f} thick"
        )
    mask = solid.mask.copy()
    mask[solid.mask] = kept
    solid = replace(solid, mask=mask)
    along_um = along_um[kept].clip(0, line.length_um).astype(np.float32)
    backgrounds = np.array([_background(values, tissue) for values in coarse.channels])
    reach_um = _reach_um(line, centres[kept], along_um) + solid.cell_um.max()
    return Nerve(solid, line, allowed, along_um, backgrounds, reach_um, tissue.left_out_share)


def _seeds(points: tuple[tuple[float, ...], ...], voxel_um: np.ndarray, grid: Solid) -> np.ndarray:
    """The cells along the user's line, in every plane if a point has no z."""
    placed = np.array([(0, *point)[-3:] for point in points])
    cells = (Line.spline((placed + 0.5) * voxel_um).points / grid.cell_um).astype(int)
    cells = cells.clip(0, np.array(grid.mask.shape) - 1)
    if len(points[0]) == 3:
        return cells
    return np.concatenate([cells + np.array([z, 0, 0]) for z in range(len(grid.mask))])


def _in_um(point: tuple[float, ...], voxel_um: np.ndarray, solid: Solid) -> np.ndarray:
    """A point with no z lies at the middle of the nearest tissue."""
    place_um = (np.array((0, *point)[-3:]) + 0.5) * voxel_um
    if len(point) == 2:
        columns = np.argwhere(solid.mask.any(axis=0))
        away_um = np.linalg.norm((columns + 0.5) * solid.cell_um[1:] - place_um[1:], axis=1)
        planes = np.flatnonzero(solid.mask[:, *columns[away_um.argmin()]])
        place_um[0] = (planes.mean() + 0.5) * solid.cell_um[0]
    return place_um


def _oriented(line: Line, head: Side | None) -> Line:
    span = line.points[-1] - line.points[0]
    clearest = int(np.abs(span).argmax())
    head = head or SIDES[clearest][0]
    axis = next(axis for axis, sides in enumerate(SIDES) if head in sides)
    if abs(span[axis]) < _MIN_SIDE_SHARE * abs(span[clearest]):
        raise VolprocError(
            f"Neither end of the nerve is clearly nearer the {head.replace('-', ' ')}. "
            "Set head={} or head={}.".format(*SIDES[clearest])
        )
    return line if (span[axis] > 0) == (head == SIDES[axis][0]) else line.reversed()


def _usual_radius_um(along_um: np.ndarray, away_um: np.ndarray, parts: int = 20) -> float:
    part = (parts * along_um / (along_um.max() + 1e-6)).astype(int)
    return float(np.median([np.percentile(away_um[part == i], 95) for i in np.unique(part)]))


def _reach_um(line: Line, centres: np.ndarray, along_um: np.ndarray) -> np.ndarray:
    nearest = np.searchsorted(line.along_um, along_um).clip(max=len(line.points) - 1)
    offsets = centres - line.points[nearest]
    return np.array([np.abs((offsets * way[nearest]).sum(axis=1)).max() for way in line.frames[1:]])


def _background(values: np.ndarray, tissue: Tissue) -> float:
    """The mean of the middle half of the surroundings. With none, the darkest of the volume."""
    near = np.sort(values[tissue.surroundings & np.isfinite(values)])
    if not len(near):
        return float(np.percentile(np.nan_to_num(values, posinf=0, neginf=0), 1))
    return float(near[len(near) // 4 : len(near) - len(near) // 4].mean(dtype=np.float64))
