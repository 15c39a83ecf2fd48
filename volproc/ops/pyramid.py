"""Writes the coarser levels of an image or a label image, each from the level before."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from volproc.engine.job import Job
from volproc.engine.records import StageRecords
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid, Box, Shape, fit_block, nearest_indices
from volproc.io.fingerprint import digest
from volproc.io.zarr_array import Files, NewArray, ZarrArray
from volproc.kernels.downsample import halve

_MIN_BLOCK_VOXELS, _MAX_BLOCK_VOXELS = 2**20, 2**23
_MIN_BLOCKS = 16


def default_chunk(shape: Shape, *, sharded: bool = True) -> Shape:
    """Small enough to read one object cheaply, and large enough to compress well."""
    side = 128 if sharded else 256
    wanted = (1, 16, side, side) if shape[1] > 1 else (1, 1, 4 * side, 4 * side)
    return tuple(map(min, wanted, shape))


def default_block(shape: Shape, unit: Shape, max_voxels: int) -> Shape:
    """Grow `unit` within planes first. Only a 2D time-lapse has several times in one block."""
    block = fit_block(shape, unit, max_voxels, (3, 2))
    return fit_block(shape, block, max_voxels, (1,) if shape[1] > 1 else (0,))


def array_stage(
    name: str, array: NewArray, block: Shape, task: object, fingerprint: str, **options: object
) -> Stage:
    """The stage whose task writes `array`, in blocks of whole shards."""
    return Stage(
        name,
        BlockGrid(array.shape, block),
        task,  # type: ignore[arg-type]
        digest(fingerprint, array.metadata_file().popitem()[1].decode()),
        outputs=[array.location],
        setup=array.metadata_file(),
        **options,  # type: ignore[arg-type]
    )


def halving_factors(fine: Shape, coarse: Shape) -> Shape:
    return tuple(1 if a == b else 2 for a, b in zip(fine, coarse, strict=True))


@dataclass(frozen=True)
class _Average:
    finer: ZarrArray
    level: NewArray
    durable: bool

    def __call__(self, box: Box) -> Outcome:
        shape = self.finer.shape
        factors = halving_factors(shape, self.level.shape)
        files: Files = {}
        for channel in range(self.level.channels):
            values = halve(self.finer.read(box.scale(factors).clip(shape), channel), factors)
            files |= self.level.encode([(box, values)], channel)
        return Outcome(files, durable=self.durable)


@dataclass(frozen=True)
class _Subsample:
    """Labels are never averaged. The level may have any shape, as it follows the image's."""

    finer: ZarrArray
    level: NewArray

    def __call__(self, box: Box) -> Outcome:
        indices = list(map(_samples, box.slices, self.finer.shape, self.level.shape))
        return Outcome(self.level.encode([(box, self.finer.pick(indices))]))


def _whole_factor(fine: int, coarse: int) -> int | None:
    factors = sorted({fine // coarse, -(-fine // coarse)} - {0})
    return next((f for f in factors if coarse in (fine // f, -(-fine // f))), None)


def _samples(part: slice, fine: int, coarse: int) -> slice | np.ndarray:
    if factor := _whole_factor(fine, coarse):
        return slice(part.start * factor, (part.stop - 1) * factor + 1, factor)
    return nearest_indices(np.arange(part.start, part.stop), coarse, fine)


def _blocks_over(boxes: Iterable[Box], fine: Shape, grid: BlockGrid) -> list[int]:
    """The blocks of a coarser level that may sample the given boxes."""
    found: set[int] = set()
    for box in boxes:
        start, stop = (
            tuple(p * coarse // size for p, coarse, size in zip(end, grid.shape, fine, strict=True))
            for end in (box.start, box.stop)
        )
        found.update(grid.touching(Box(start, stop).grow((0, 2, 2, 2))))
    return sorted(found)


def write_levels(
    job: Job,
    stage: Stage,
    records: StageRecords,
    array: NewArray,
    shapes: Iterable[Shape],
    *,
    durable: bool = True,
) -> None:
    """Write the levels below `array`, which `stage` wrote. Sparse arrays are subsampled."""
    name = stage.name
    for number, shape in enumerate(shapes, start=int(array.location.name) + 1):
        chunk = default_chunk(shape, sharded=array.zarr_format == 3)
        share = _MAX_BLOCK_VOXELS if array.sparse else math.prod(shape) // _MIN_BLOCKS
        block = default_block(shape, chunk, min(max(share, _MIN_BLOCK_VOXELS), _MAX_BLOCK_VOXELS))
        location = array.location.parent / number
        level = replace(array, location=location, shape=shape, shard=block, chunk=chunk)
        only = None
        if array.sparse and shape[0] == array.shape[0]:
            written = map(stage.grid.box, records.blocks)
            only = _blocks_over(written, array.shape, BlockGrid(shape, block))
        finer = array.stored
        task = _Subsample(finer, level) if array.sparse else _Average(finer, level, durable)
        stage = array_stage(f"{name}-{number}", level, block, task, stage.fingerprint, only=only)
        records, array = job.run(stage), level
