"""Measures and judges whole objects, then numbers the kept ones and writes the tables."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from volproc.engine.job import Job
from volproc.engine.stage import Outcome, Stage
from volproc.grid import Box
from volproc.io.fingerprint import digest
from volproc.io.image import ImageInfo
from volproc.io.location import Location
from volproc.io.named_arrays import encode_arrays, read_arrays
from volproc.io.regions import Regions
from volproc.io.store import REJECTED_SUFFIX
from volproc.io.tables import ParquetEncoder, table_files, text_column
from volproc.kernels.objects import (
    REASONS,
    Rules,
    Table,
    in_micrometres,
    measure_objects,
    plane_sums,
    take_rows,
)
from volproc.kernels.runs import Raster, Runs
from volproc.ops.fragments import FragmentFiles, Fragments, Renaming

_WRITE_ROWS = 2**16


def public_columns(objects: Table, info: ImageInfo) -> Table:
    """The columns of a table that users see, but for the label."""
    hidden = {"object", "verdict"} | (set() if "T" in info.axes else {"t"})
    shown = {name: column for name, column in objects.items() if name not in hidden}
    return shown | in_micrometres(objects, info.voxel_size_um)


@dataclass(frozen=True)
class _MeasureBlock:
    fragments: FragmentFiles
    rules: Rules
    regions: Regions | None
    objects: FragmentFiles

    def __call__(self, box: Box, joins: Renaming) -> Outcome:
        objects = measure_objects(self.fragments.owned_sums(box, joins))
        if not len(objects["object"]):
            return Outcome()
        objects["verdict"] = self.rules.judge(objects)
        if self.regions is not None:
            objects["mask_label"] = self._regions_of(objects, self.regions)
        file = self.objects.file(self.objects.grid.index(box), "objects")
        return Outcome({file.url: encode_arrays(objects=objects)}, value=True)

    def _regions_of(self, objects: Table, regions: Regions) -> np.ndarray:
        """The region at the centroid or, if that lies in none, at the first voxel."""
        raster = self.fragments.raster
        centres = [objects["t"], *(np.floor(objects[axis] + 0.5) for axis in "zyx")]
        found = self._sample(regions, raster.keys([c.astype(np.int64) for c in centres]))
        found[found == 0] = self._sample(regions, objects["object"][found == 0])
        return found

    def _sample(self, regions: Regions, keys: np.ndarray) -> np.ndarray:
        raster, grid = self.fragments.raster, self.fragments.grid
        found = np.zeros(len(keys), np.int64)
        blocks = raster.blocks(keys, grid)
        for block in np.unique(blocks):
            box = grid.box(block)
            position = np.stack(raster.position(keys[blocks == block]), axis=1) - box.start
            found[blocks == block] = regions.read(box)[tuple(position.T)]
        return found


@dataclass(frozen=True)
class Numbering:
    kept: np.ndarray
    """The names of the kept objects, sorted. An object's id is its place here, from 1."""
    summary: dict[str, Any]
    fingerprint: str


def number_objects(
    job: Job,
    fragments: Fragments,
    rules: Rules,
    info: ImageInfo,
    regions: Regions | None,
) -> Numbering:
    """Write the tables of kept and of rejected objects."""
    grid = fragments.files.grid
    files = FragmentFiles(job.folder("measure"), grid)
    fingerprint = digest(fragments.fingerprint, rules)
    task = _MeasureBlock(fragments.files, rules, regions, files)
    stage = Stage(
        "measure", grid, task, fingerprint, only=fragments.occupied, payload=fragments.joins_for
    )
    blocks = list(job.run(stage).values)
    kept_file = job.folder("table") / "kept"
    groups = [job.store.table(job.name), job.store.table(job.name + REJECTED_SUFFIX)]

    def write_tables() -> Outcome:
        writer = _TableWriter(info)
        writer.add(_no_objects(regions is not None))
        # Objects that start in one layer of blocks are consecutive in raster order.
        for _, layer in itertools.groupby(blocks, lambda index: grid.box(index).start[:2]):
            writer.add(_read_layer([files.file(index, "objects") for index in layer]))
        written = table_files(groups[0], writer.kept.finish(), job.name)
        written |= table_files(groups[1], writer.rejected.finish())
        written[kept_file.url] = encode_arrays(kept={"names": np.concatenate(writer.names)})
        return Outcome(written, writer.summary())

    summary = job.run_here(
        "table",
        digest(fingerprint, info.voxel_size_um),
        write_tables,
        [group.location for group in groups],
    )
    return Numbering(read_arrays(kept_file)["kept"]["names"], summary, fingerprint)


def _read_layer(files: list[Location]) -> Table:
    parts = [read_arrays(file)["objects"] for file in files]
    # A column at a time, so that the layer is never held twice.
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def _no_objects(has_regions: bool) -> Table:
    box = Box.of((1, 1, 1, 1))
    pixels = np.zeros(box.shape, np.uint8)
    runs = Runs.of_array(pixels, box, Raster(box.shape))
    objects = measure_objects(plane_sums(runs, runs.start, pixels, box))
    objects["verdict"] = Rules().judge(objects)
    return objects | ({"mask_label": runs.start} if has_regions else {})


class _TableWriter:
    def __init__(self, info: ImageInfo) -> None:
        self.kept, self.rejected = ParquetEncoder(), ParquetEncoder()
        self.names: list[np.ndarray] = []
        self._info = info
        self._verdicts = np.zeros(len(REASONS), np.int64)
        self._by_time: Counter[int] = Counter()

    def add(self, objects: Table) -> None:
        order = np.argsort(objects["object"], kind="stable")
        for first in range(0, max(len(order), 1), _WRITE_ROWS):
            batch = take_rows(objects, order[first : first + _WRITE_ROWS])
            kept, rejected = (take_rows(batch, (batch["verdict"] == 0) == k) for k in (True, False))
            labels = np.arange(len(kept["object"])) + self._verdicts[0] + 1
            self.kept.add({"label": labels, **public_columns(kept, self._info)})
            reasons = text_column(rejected["verdict"], REASONS)
            self.rejected.add({"reason": reasons, **public_columns(rejected, self._info)})
            self.names.append(kept["object"])
            self._verdicts += np.bincount(batch["verdict"], minlength=len(REASONS))
            self._by_time.update(dict(enumerate(np.bincount(kept["t"]).tolist())))

    def summary(self) -> dict[str, Any]:
        count, *rejected = self._verdicts.tolist()
        summary = {
            "count": count,
            "rejected": sum(rejected),
            "rejected_by": {rule: n for rule, n in zip(REASONS[1:], rejected, strict=True) if n},
        }
        if (times := self._info.shape[0]) > 1:
            summary["count_by_time"] = [self._by_time[t] for t in range(times)]
        return summary
