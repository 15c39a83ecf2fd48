"""Counts, volumes and densities for each label of a mask."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from volproc.engine.job import Job
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid, Box, spread_indices
from volproc.io.fingerprint import digest
from volproc.io.image import ImageInfo
from volproc.io.named_arrays import encode_arrays, read_arrays
from volproc.io.regions import Regions
from volproc.io.store import Store
from volproc.io.tables import encode_table, open_table, table_files, text_column
from volproc.ops.pyramid import default_block, default_chunk

REGIONS_SUFFIX = "_regions"
UM3_PER_MM3 = 1e9
_STAGE = "region-table"
_BLOCK_VOXELS = 2**23
_FOOTPRINT_SHAPE = (128, 512, 512)


@dataclass(frozen=True)
class _CountVoxels:
    regions: Regions

    def __call__(self, box: Box) -> Outcome:
        found = self.regions.voxels_by_label(box) if self.regions.touches(box) else {}
        return Outcome(value=list(found.items()) or None)


def tabulate_regions(
    job: Job, regions: Regions, info: ImageInfo, fingerprint: str
) -> dict[str, Any]:
    """Write a row for each region, also for the summary. `fingerprint` covers the objects."""
    grid = BlockGrid(
        info.shape, default_block(info.shape, default_chunk(info.shape), _BLOCK_VOXELS)
    )
    blocks = job.run(Stage("regions", grid, _CountVoxels(regions), regions.fingerprint())).values
    group = job.store.table(job.name + REGIONS_SUFFIX)

    def write() -> Outcome:
        voxels: Counter[int] = Counter()
        for found in blocks.values():
            voxels.update(dict(found))
        columns = _columns(job, voxels, info)
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        names = [regions.name(label) for label in sorted(voxels)]
        if any(names):
            columns["name"] = text_column(np.arange(len(names)), names)
            rows = [row | {"name": name} for row, name in zip(rows, names, strict=True)]
        files = table_files(group, encode_table(columns))
        files[(job.folder(_STAGE) / "footprint").url] = _encode_footprint(regions)
        return Outcome(files, [{k: np.asarray(v).item() for k, v in row.items()} for row in rows])

    fingerprint = digest(fingerprint, info.voxel_size_um)
    return {"regions": job.run_here(_STAGE, fingerprint, write, [group.location])}


def _columns(job: Job, voxels: Counter[int], info: ImageInfo) -> dict[str, Any]:
    with open_table(job.store.table(job.name)) as file:
        objects = file.read(["mask_label", "voxels"])
    labels = np.array(sorted(voxels), np.int64)
    which = np.searchsorted(labels, objects["mask_label"].to_numpy())
    count = np.bincount(which, minlength=len(labels))
    filled = np.bincount(which, objects["voxels"].to_numpy(), len(labels)).astype(np.int64)
    size = np.array([voxels[label] for label in labels.tolist()], np.int64)
    columns: dict[str, Any] = {"mask_label": labels, "count": count}
    columns |= {"region_voxels": size, "object_voxels": filled}
    if all(info.voxel_size_um):
        voxel_um3 = math.prod(side or 0 for side in info.voxel_size_um)
        columns["volume_mm3"] = size * voxel_um3 / UM3_PER_MM3
        columns["object_volume_um3"] = filled * voxel_um3
        columns["density_per_mm3"] = count / columns["volume_mm3"]
    return columns


def _encode_footprint(regions: Regions) -> bytes:
    picks = map(spread_indices, regions.shape[1:], _FOOTPRINT_SHAPE)
    inside = regions.inside(list(map(np.array, picks)))
    return encode_arrays(footprint={"inside": inside})


def read_footprint(store: Store, name: str) -> np.ndarray | None:
    """A coarse (z, y, x) mask of where a result was computed. None if that was everywhere."""
    if _STAGE not in (store.record(name) or {}).get("stages", ()):
        return None
    return read_arrays(store.work(name) / _STAGE / "data" / "footprint")["footprint"]["inside"]
