"""Turns a time-lapse mask into cells. Each blob is filled and split once, whole, in the block that
holds its first pixel, which hands the other blocks their parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from volproc.engine.job import Job
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid, Box, Shape
from volproc.io.fingerprint import digest
from volproc.io.image import Channel
from volproc.io.location import Location
from volproc.io.named_arrays import encode_arrays, read_arrays
from volproc.io.regions import Regions
from volproc.io.zarr_array import ZarrArray
from volproc.kernels.cells import CellLimits, split_blobs
from volproc.kernels.objects import Rules
from volproc.kernels.runs import Raster, Runs
from volproc.ops.foreground import Found
from volproc.ops.fragments import ByBlock, FragmentFiles, Renaming, find_fragments
from volproc.ops.label import label_grid, label_objects

_CONNECTIVITY = 8
_TOO_SMALL = -1
"""The value of a blob under the size limit. It is measured, and listed as rejected."""


@dataclass(frozen=True)
class _Blobs:
    mask: ZarrArray
    shape: Shape

    def find(self, box: Box) -> Found:
        return Found(Runs.of_array(self.mask.read(box) > 0, box, Raster(self.shape)))


@dataclass(frozen=True)
class _Cells:
    """A foreground in which cells that touch have different values."""

    folder: Location
    grid: BlockGrid

    @property
    def shape(self) -> Shape:
        return self.grid.shape

    def parts_for(self, block: int) -> Location:
        """The folder of a block's runs, with a file from each block that gave it any."""
        return self.folder / f"{block // 1000}/{block}"

    def find(self, box: Box) -> Found:
        raster = Raster(self.shape)
        folders = map(self.parts_for, self.grid.touching(box))
        files = [folder / name for folder in folders for name in folder.keys() if name.isdecimal()]  # noqa: SIM118
        parts = [Runs(raster, **read_arrays(file)["runs"]) for file in files]
        runs = Runs.merged([Runs(raster, *np.zeros((3, 0), np.int64)), *parts]).clip(box)
        # A small blob in a cell's hole has become part of that cell.
        small = runs.value == _TOO_SMALL
        cells = runs[~small]
        begun, ended = (
            np.searchsorted(ends, runs.start, "right") for ends in (cells.start, cells.stop)
        )
        return Found(runs[~small | (begun == ended)])


@dataclass(frozen=True)
class _SplitBlock:
    blobs: FragmentFiles
    mask: ZarrArray
    limits: CellLimits
    cells: _Cells

    def __call__(self, box: Box, joins: Renaming) -> Outcome:
        owned = self.blobs.owned_runs(box, joins)
        if not len(owned):
            return Outcome()
        planes = ByBlock(owned.start // owned.raster.strides[1])
        runs = Runs.merged(
            [p for plane in planes.blocks for p in self._split(owned[planes[plane]])]
        )
        grid, files = self.cells.grid, {}
        for block in grid.touching(runs.bounds()):
            if len(part := runs.clip(grid.box(block))):
                file = self.cells.parts_for(block) / grid.index(box)
                columns = {"start": part.start, "stop": part.stop, "value": part.value}
                files[file.url] = encode_arrays(runs=columns)
        return Outcome(files)

    def _split(self, owned: Runs) -> list[Runs]:
        """The cells among some blobs of one plane, and the blobs that are too small."""
        numbers = np.unique(owned.value, return_inverse=True)[1]
        region = owned.bounds()
        blobs = owned.with_values(numbers + 1).paint(region, np.int32)[0, 0]
        large = np.bincount(numbers, owned.length) >= self.limits.min_area_px
        cells = split_blobs(self.mask.read(region)[0, 0], blobs, self.limits)
        runs = Runs.of_array(cells[None, None], region, owned.raster)
        # A cell is named by its first pixel, as no other block's cell can be.
        _, first, which = np.unique(runs.value, return_index=True, return_inverse=True)
        small = owned[~large[numbers]]
        return [
            runs.with_values(runs.start[first][which] + 1),
            small.with_values(np.full(len(small), _TOO_SMALL)),
        ]


def label_cells(
    job: Job,
    mask: ZarrArray,
    fingerprint: str,
    channel: Channel,
    limits: CellLimits,
    regions: Regions | None,
    summary: dict[str, Any],
) -> None:
    """Store a row and an id for each cell in each frame, and finish the job."""
    grid = label_grid(channel.image, job.compute)
    blobs = find_fragments(
        job, _Blobs(mask, grid.shape), fingerprint, grid, _CONNECTIVITY, name="blobs"
    )
    cells = _Cells(job.folder("split"), grid)
    fingerprint = digest(blobs.fingerprint, limits)
    task = _SplitBlock(blobs.files, mask, limits, cells)
    job.run(Stage("split", grid, task, fingerprint, only=blobs.occupied, payload=blobs.joins_for))
    rules = Rules(min_voxels=limits.min_area_px)
    label_objects(
        job,
        cells,
        fingerprint,
        channel,
        connectivity=_CONNECTIVITY,
        rules=rules,
        regions=regions,
        summary=summary,
    )
