"""Measures objects from sums that add up across blocks, and judges them by rules.

Everything here is a table: a dict of arrays of one length. *Sums* have a row for each object and
plane. They are integers, so the order in which blocks add them cannot change the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from volproc.grid import Box
from volproc.kernels.runs import Runs

Table = dict[str, np.ndarray]

_FRACTION_SCALE = 2.0**32
_REDUCERS = {
    **dict.fromkeys(["voxels", "y_sum", "x_sum", "whole_sum", "fraction_sum"], np.add),
    **dict.fromkeys(["y_min", "x_min", "object", "t", "z"], np.minimum),
    **dict.fromkeys(["y_max", "x_max", "max_intensity"], np.maximum),
}
REASONS = ("", "min_planes", "min_voxels", "max_drift_px")
"""The rule behind each verdict. 0 is a kept object."""


def take_rows(table: Table, which: np.ndarray | slice) -> Table:
    return {name: column[which] for name, column in table.items()}


def stack_rows(tables: Sequence[Table]) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def plane_sums(runs: Runs, objects: np.ndarray, pixels: np.ndarray | None, box: Box) -> Table:
    """The sums of runs that belong to `objects`. `pixels`, if any, fill `box`."""
    t, z, y, x = runs.position
    length = runs.length
    sums = {
        "object": objects,
        "t": t,
        "z": z,
        "voxels": length,
        "y_sum": y * length,
        "x_sum": length * (2 * x + length - 1) // 2,
        "y_min": y,
        "y_max": y,
        "x_min": x,
        "x_max": x + length - 1,
    }
    if pixels is not None:
        sums |= _intensity_sums(runs, pixels, box)
    return add_sums(sums)


def _intensity_sums(runs: Runs, pixels: np.ndarray, box: Box) -> Table:
    whole, peak = np.zeros((2, len(runs)))
    fraction = np.zeros(len(runs), np.int64)
    flat = pixels.ravel()
    for which, indices in runs.voxels(box):
        values = flat[indices]
        starts = np.cumsum(runs.length[which]) - runs.length[which]
        if values.dtype.kind == "f":  # fixed point, since sums of floats depend on their order
            values = np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0)
            peak[which] = np.maximum.reduceat(values, starts)
            parts, values = np.modf(values)
            fraction[which] = np.add.reduceat((parts * _FRACTION_SCALE).astype(np.int64), starts)
        else:
            peak[which] = np.maximum.reduceat(values, starts)
        whole[which] = np.add.reduceat(values, starts, dtype=np.float64)
    return {"whole_sum": whole, "fraction_sum": fraction, "max_intensity": peak}


def add_sums(sums: Table) -> Table:
    """Merge the rows of each object and plane, and sort them so."""
    order = np.lexsort((sums["z"], sums["object"]))
    starts = _group_starts(sums["object"][order], sums["z"][order])
    return {name: _REDUCERS[name].reduceat(column[order], starts) for name, column in sums.items()}


def _group_starts(*columns: np.ndarray) -> np.ndarray:
    changes = np.zeros(len(columns[0]), bool)
    changes[:1] = True
    for column in columns:
        changes[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changes)


def measure_objects(sums: Table) -> Table:
    """A row for each object, from the whole of its sums as `add_sums` gives them."""
    starts = _group_starts(sums["object"])
    total = {name: _REDUCERS[name].reduceat(column, starts) for name, column in sums.items()}
    voxels, area = total["voxels"], sums["voxels"]
    planes = np.diff(starts, append=len(area))
    y_steps, x_steps = (np.diff(sums[name] / area, prepend=0) for name in ("y_sum", "x_sum"))
    drift_px = np.sqrt(y_steps**2 + x_steps**2)
    drift_px[starts] = 0
    objects = {
        "object": total["object"],
        "voxels": voxels,
        "t": total["t"].astype(np.int32),
        "z": np.add.reduceat(sums["z"] * area, starts) / voxels,
        "y": total["y_sum"] / voxels,
        "x": total["x_sum"] / voxels,
        "z_min": total["z"].astype(np.int32),
        "z_max": np.maximum.reduceat(sums["z"], starts).astype(np.int32),
        **{name: total[name].astype(np.int32) for name in ("y_min", "y_max", "x_min", "x_max")},
        "planes": planes.astype(np.int32),
        "max_plane_area_px": np.maximum.reduceat(area, starts),
        "max_drift_px": np.maximum.reduceat(drift_px, starts),
        "mean_drift_px": np.add.reduceat(drift_px, starts) / np.maximum(planes - 1, 1),
    }
    if "whole_sum" in total:
        intensity = total["whole_sum"] + total["fraction_sum"] / _FRACTION_SCALE
        objects |= {"mean_intensity": intensity / voxels, "max_intensity": total["max_intensity"]}
    return objects


def in_micrometres(objects: Table, voxel_size_um: Sequence[float | None]) -> Table:
    """The figures that the known voxel sizes allow."""
    z_um, y_um, x_um = voxel_size_um
    columns = {f"{a}_um": objects[a] * s for a, s in zip("zyx", voxel_size_um, strict=True) if s}
    if y_um and x_um:
        columns["max_plane_area_um2"] = objects["max_plane_area_px"] * (y_um * x_um)
        if np.isclose(y_um, x_um, rtol=0.01):
            columns["max_drift_um"] = objects["max_drift_px"] * x_um
        if z_um:
            columns["volume_um3"] = objects["voxels"] * (z_um * y_um * x_um)
    return columns


@dataclass(frozen=True)
class Rules:
    """What an object must satisfy to be kept. The defaults keep everything."""

    min_planes: int = 1
    min_voxels: int = 1
    max_drift_px: float | None = None
    drift: Literal["max", "mean"] = "max"

    def judge(self, objects: Table) -> np.ndarray:
        """For each object, the first rule that it breaks, as an index into `REASONS`."""
        limit_px = np.inf if self.max_drift_px is None else self.max_drift_px
        broken = [
            objects["planes"] < self.min_planes,
            objects["voxels"] < self.min_voxels,
            objects[f"{self.drift}_drift_px"] > limit_px,
        ]
        return np.select(broken, [1, 2, 3], 0).astype(np.uint8)
