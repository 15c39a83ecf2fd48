"""Turns a foreground into a label image and its tables."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from volproc.engine.compute import Compute
from volproc.engine.job import Job
from volproc.engine.stage import Outcome
from volproc.grid import BlockGrid, Box, round_up
from volproc.io.fingerprint import digest
from volproc.io.image import Channel, Image
from volproc.io.omezarr import ZarrImage, open_zarr
from volproc.io.pyramid import pyramid_of
from volproc.io.regions import Regions
from volproc.io.store import REJECTED_SUFFIX
from volproc.io.zarr_array import NewArray, dividing_chunk
from volproc.io.zarr_group import NGFF_VERSIONS
from volproc.kernels.objects import Rules
from volproc.ops.foreground import Foreground, Within
from volproc.ops.fragments import ByBlock, FragmentFiles, Fragments, Renaming, find_fragments
from volproc.ops.object_table import number_objects
from volproc.ops.pyramid import array_stage, default_block, default_chunk, write_levels
from volproc.ops.region_table import REGIONS_SUFFIX, tabulate_regions

_BLOCK_VOXELS = 2**25


def label_grid(image: Image, compute: Compute) -> BlockGrid:
    """The blocks that were asked for, however small, or else blocks of the image's chunks."""
    shape = image.info.shape
    block = compute.block_for(shape)
    if block is None:
        grain = (1, *map(min, image.grain[1:], (128, 4096, 4096)))
        unit = tuple(map(round_up, default_chunk(shape), grain))
        while np.prod(unit) > 2 * _BLOCK_VOXELS and unit[1] > 1:
            unit = (1, unit[1] // 2, *unit[2:])
        block = default_block(shape, unit, _BLOCK_VOXELS)
    return BlockGrid(shape, block)


def label_objects(
    job: Job,
    foreground: Foreground,
    fingerprint: str,
    channel: Channel,
    *,
    connectivity: int = 26,
    rules: Rules | None = None,
    regions: Regions | None = None,
    summary: dict[str, Any] | None = None,
) -> None:
    """Label, measure and judge the foreground, store the result, and finish the job.

    `channel` gives the intensities and the levels to follow. `fingerprint` covers it and the
    foreground. A `connectivity` of 4 or 8 keeps planes apart.
    """
    if regions is not None:
        foreground = Within(foreground, regions)
        fingerprint = digest(fingerprint, regions.fingerprint())
    grid = label_grid(channel.image, job.compute)
    fragments = find_fragments(job, foreground, fingerprint, grid, connectivity, channel)
    numbering = number_objects(job, fragments, rules or Rules(), channel.image.info, regions)
    blocks, lookup = _id_lookups(fragments, numbering.kept)
    paint, count = partial(_PaintBlock, fragments.files), len(numbering.kept)
    write_label_image(
        job, channel.image, grid, count, paint, numbering.fingerprint, only=blocks, payload=lookup
    )
    tables = [job.name, job.name + REJECTED_SUFFIX]
    if regions is not None:
        by_region = tabulate_regions(job, regions, channel.image.info, numbering.fingerprint)
        summary = by_region | (summary or {})
        tables.append(job.name + REGIONS_SUFFIX)
    job.finish(numbering.summary | (summary or {}), labels=True, tables=tables)


@dataclass(frozen=True)
class _PaintBlock:
    fragments: FragmentFiles
    array: NewArray

    def __call__(self, box: Box, ids: Renaming) -> Outcome:
        runs = self.fragments.runs(self.fragments.grid.index(box))
        runs = runs.with_values(ids(runs.value, 0))
        runs = runs[runs.value > 0]
        labels = runs.paint(box, self.array.dtype)
        cells = runs.cells(self.array.chunk, box)
        return Outcome(self.array.encode((cell, labels[cell.slices_in(box)]) for cell in cells))


def _id_lookups(
    fragments: Fragments, kept: np.ndarray
) -> tuple[list[int], Callable[[int], Renaming]]:
    """The blocks that hold a kept object, and each one's lookup from fragments to ids."""
    ids = Renaming(kept, np.arange(1, len(kept) + 1))
    joined_ids = ids(fragments.joins.new, 0)
    names = np.concatenate([kept, fragments.joins.old[joined_ids > 0]])
    numbers = np.concatenate([ids.new, joined_ids[joined_ids > 0]])
    by_block = ByBlock(fragments.files.raster.blocks(names, fragments.files.grid))

    def lookup(block: int) -> Renaming:
        which = by_block[block]
        which = which[np.argsort(names[which])]
        return Renaming(names[which], numbers[which])

    return by_block.blocks.tolist(), lookup


def write_label_image(
    job: Job,
    image: Image,
    grid: BlockGrid,
    count: int,
    paint: Callable[[NewArray], Callable[..., Outcome]],
    fingerprint: str,
    **stage_options: Any,
) -> None:
    """Write ids up to `count` with the levels of `image`. `paint` makes the task for level 0."""
    if isinstance(image, ZarrImage) and "multiscales" in job.store.group.ome():
        own = open_zarr(job.store.location)  # labels of a prediction line up with the store's image
        image = own if own.info.shape == grid.shape and own.location != image.location else image
    group, pyramid = job.store.labels(job.name), pyramid_of(image)
    dtype = np.promote_types(np.min_scalar_type(count), np.uint16)
    chunk = dividing_chunk(grid.block, default_chunk(grid.block))
    array = NewArray(
        group.location / 0,
        pyramid.axes,
        group.zarr_format,
        grid.shape,
        dtype,
        grid.block,
        chunk,
        sparse=True,
    )
    stage = array_stage("write", array, grid.block, paint(array), fingerprint, **stage_options)
    write_levels(job, stage, job.run(stage), array, pyramid.shapes[1:])
    about: dict[str, Any] = {"colors": [{"label-value": 0, "rgba": [0, 0, 0, 0]}]}
    if isinstance(image, ZarrImage):
        about["source"] = {"image": job.store.link_to(image.location, group.location)}
    if group.zarr_format == 2:
        about["version"] = NGFF_VERSIONS[2]
    ome = pyramid.metadata(job.name, "nearest", group.zarr_format) | {"image-label": about}
    job.run_here("metadata", digest(ome), lambda: Outcome(group.files(group.wrap_ome(ome))))
