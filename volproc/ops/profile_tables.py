"""The tables of a nerve's profile: its bins, its objects, and its histograms."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from volproc.errors import VolprocError
from volproc.io.image import ImageInfo
from volproc.io.tables import open_table
from volproc.ops.nerve import Nerve
from volproc.ops.nerve_intensity import Intensities, level_floors
from volproc.ops.region_table import UM3_PER_MM3, read_footprint
from volproc.ops.result import Result

OBJECTS_SUFFIX, HISTOGRAM_SUFFIX = "_objects", "_histogram"
MAX_BINS = 2000
_SLIVER_SHARE = 0.25
Columns = dict[str, Any]


def channel_titles(info: ImageInfo) -> list[str]:
    """A distinct name for each channel, with which its columns start."""
    names = info.channel_names or [""] * info.channels
    uses = Counter(names)
    return [name if name and uses[name] == 1 else f"channel{i}" for i, name in enumerate(names)]


@dataclass(frozen=True)
class Bins:
    edges_um: np.ndarray

    @classmethod
    def of(cls, length_um: float, bin_um: float) -> Bins:
        """A sliver at the far end joins the bin before it.

        >>> Bins.of(210, 100).edges_um.tolist()
        [0.0, 100.0, 210.0]
        """
        count = max(math.ceil(length_um / bin_um - _SLIVER_SHARE), 1)
        if count > MAX_BINS:
            raise VolprocError(
                f"Bins of {bin_um:g} µm would cut this nerve into {count:,}, and the limit is "
                f"{MAX_BINS:,}. Raise bin_um to {math.ceil(length_um / MAX_BINS)} or more."
            )
        return cls(np.append(np.arange(count) * bin_um, float(length_um)))

    def __len__(self) -> int:
        return len(self.edges_um) - 1

    def index(self, along_um: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges_um[1:-1], along_um, "right")

    def volumes_mm3(self, nerve: Nerve, counted: np.ndarray | bool = True) -> np.ndarray:
        """Each cell is spread over its own length, or bins would hold whole layers of cells."""
        volumes = nerve.solid.cells[1] * counted / UM3_PER_MM3
        nearest = np.searchsorted(nerve.line.along_um, nerve.along_um).clip(1) - 1
        lengths_um = np.linalg.norm(nerve.line.frames[0] * nerve.solid.cell_um, axis=1)[nearest]
        shifts = (np.arange(8) + 0.5) / 8 - 0.5
        parts = (self.index(nerve.along_um + shift * lengths_um) for shift in shifts)
        return np.mean([np.bincount(part, volumes, len(self)) for part in parts], axis=0)


def place_objects(objects: Result, nerve: Nerve, info: ImageInfo) -> Columns:
    """The objects' table, with where each lies. Those outside the nerve have NaN."""
    with open_table(objects.store.table(objects.name)) as file:
        table = file.read()
    centroids = np.column_stack([table[axis].to_numpy() for axis in "zyx"])
    points = (centroids + 0.5) * np.array(info.voxel_size_um)
    inside = nerve.near.holds(points)
    along_um, from_line_um = nerve.line.locate(points[inside])
    found = along_um.clip(0, nerve.line.length_um), nerve.depths_um(points[inside]), from_line_um
    columns: Columns = {name: table[name].combine_chunks() for name in table.column_names}
    for name, values in zip(("distance_um", "depth_um", "from_line_um"), found, strict=True):
        columns[name] = np.full(len(points), np.nan)
        columns[name][inside] = values
    return columns


def density_columns(objects: Result, along_um: np.ndarray, nerve: Nerve, bins: Bins) -> Columns:
    """Densities are per volume of the tissue in which the objects were counted."""
    counted: np.ndarray | bool = True
    if (footprint := read_footprint(objects.store, objects.name)) is not None:
        cells = nerve.solid.cells[0] / nerve.solid.extent_um * footprint.shape
        counted = footprint[tuple(cells.astype(int).clip(max=np.array(footprint.shape) - 1).T)]
    volume_mm3 = bins.volumes_mm3(nerve, counted)
    count = np.bincount(bins.index(along_um[np.isfinite(along_um)]), minlength=len(bins))
    return {
        "count": count,
        "counted_volume_mm3": volume_mm3,
        "density_per_mm3": ratio(count, volume_mm3),
    }


def intensity_columns(found: Intensities, titles: list[str], thresholds: np.ndarray) -> Columns:
    columns = {}
    for channel, title in enumerate(titles):
        voxels = found.voxels[channel]
        columns[f"{title}_intensity"] = ratio(found.total[channel], voxels)
        measured = voxels * np.isfinite(thresholds[channel])
        columns[f"{title}_bright_fraction"] = ratio(found.bright[channel], measured)
    return columns


def histogram_columns(found: Intensities, titles: list[str]) -> Columns:
    channel, bin_index, level = np.nonzero(found.histogram)
    return {
        "channel": pa.array(titles).take(channel),
        "bin": bin_index,
        "intensity_from": level_floors(level),
        "voxels": found.histogram[channel, bin_index, level],
    }


def ratio(top: Any, bottom: Any) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=np.asarray(bottom) > 0)
