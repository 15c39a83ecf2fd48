"""Copies any image into OME-Zarr, with a pyramid."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from volproc.engine.claim import needs_work, open_job
from volproc.engine.compute import Compute
from volproc.engine.engine import Engine
from volproc.engine.job import Job, stage_records
from volproc.engine.stage import Outcome
from volproc.errors import VolprocError
from volproc.grid import Box, Shape, ceil_div, round_up
from volproc.io.display import display_settings
from volproc.io.fingerprint import digest
from volproc.io.image import Image
from volproc.io.location import Location
from volproc.io.omezarr import Level, ZarrImage, open_zarr
from volproc.io.pyramid import Pyramid, plan_pyramid
from volproc.io.series import SeriesImage
from volproc.io.store import FORMAT_VERSION, IMAGE_JOB, Store
from volproc.io.zarr_array import FAST_BLOSC, SMALL_BLOSC, Blosc, Files, NewArray, dividing_chunk
from volproc.kernels.downsample import halve
from volproc.ops.pyramid import (
    array_stage,
    default_block,
    default_chunk,
    halving_factors,
    write_levels,
)

# Larger shards are not reused by the allocator, and their page faults cost a seventh of the time.
_BLOCK_BYTES = 2**25
_SMALL_IMAGE_BYTES = 2**32
_MAX_BLOCK_BYTES = 2**28
_SHARD_SIDE_PX = 2048
_FAST_SIZE_RATIO = 1.05
_STAGE = "ingest"


@dataclass(frozen=True)
class _Copy:
    """Writes level 0 and, while the block is in memory, level 1."""

    image: Image
    array: NewArray
    halved: NewArray | None
    durable: bool

    def __call__(self, box: Box) -> Outcome:
        files: Files = {}
        for channel, values in enumerate(self.image.read_channels(box)):
            files |= self.array.encode([(box, values)], channel)
            if self.halved:
                factors = halving_factors(self.array.shape, self.halved.shape)
                piece = (box.coarsen(factors), halve(values, factors))
                files |= self.halved.encode([piece], channel)
        return Outcome(files, durable=self.durable)


def ingest_layout(
    image: Image, compute: Compute, *, sharded: bool = True
) -> tuple[Shape, Shape, Shape]:
    """The block, the shard and the chunk. A block is whole grains, so each is decoded once."""
    info = image.info
    chunk = default_chunk(info.shape, sharded=sharded)
    if block := compute.block_for(info.shape):
        return block, block, dividing_chunk(block, chunk)
    voxel_bytes = info.dtype.itemsize * info.channels
    grain = tuple(map(min, image.grain, info.shape))
    unit = tuple(map(_common_step, grain, chunk, info.shape))
    # Where one plane is a large piece, a shallower chunk keeps the block small.
    while chunk[1] > 1 and math.prod(unit) * voxel_bytes > _MAX_BLOCK_BYTES and grain[1] == 1:
        chunk = (1, chunk[1] // 2, *chunk[2:])
        unit = (unit[0], chunk[1], *unit[2:])
    if math.prod(unit) * voxel_bytes > _MAX_BLOCK_BYTES:
        unit = tuple(map(round_up, grain, chunk))
    block = default_block(info.shape, unit, _BLOCK_BYTES // voxel_bytes)
    sides = dividing_chunk(
        tuple(map(ceil_div, block[2:], chunk[2:])), tuple(_SHARD_SIDE_PX // n for n in chunk[2:])
    )
    return block, (*block[:2], *(a * b for a, b in zip(sides, chunk[2:], strict=True))), chunk


def _bytes(image: Image) -> int:
    return math.prod(image.info.shape) * image.info.channels * image.info.dtype.itemsize


def _common_step(grain: int, chunk: int, size: int) -> int:
    return min(math.lcm(grain, chunk), round_up(size, chunk))


def _choose_blosc(image: Image, array: NewArray) -> Blosc:
    """The fast codec, if it packs the middle of the image about as well as plain Zstandard."""
    shape = image.info.shape
    if image.info.dtype.itemsize == 1 or _bytes(image) < _BLOCK_BYTES:
        return SMALL_BLOSC
    middle = (shape[0] // 2, shape[1] // 2, max(shape[2] // 2 - 32, 0), 0)
    box = Box.at(middle, (1, 1, 64, 8192)).clip(shape)
    values = np.concatenate(image.read_channels(box), axis=1)

    whole = values.shape
    trial = NewArray(array.location, "ZYX", 3, whole, values.dtype, whole, whole)
    fast, plain = (
        sum(map(len, option.encode([(Box.of(whole), values)]).values()))
        for option in (replace(trial, blosc=FAST_BLOSC), replace(trial, sparse=True))
    )
    return FAST_BLOSC if fast <= _FAST_SIZE_RATIO * plain else SMALL_BLOSC


def _halved(array: NewArray, pyramid: Pyramid) -> NewArray | None:
    """Level 1, if each shard of level 0 halves to one of its own."""
    if len(pyramid.shapes) < 2:
        return None
    shape = pyramid.shapes[1]
    factors = halving_factors(array.shape, shape)
    axes = zip(array.shard, factors, array.shape, strict=True)
    if any(side % factor and side < size for side, factor, size in axes):
        return None
    shard = tuple(map(ceil_div, array.shard, factors))
    chunk = dividing_chunk(shard, default_chunk(shape, sharded=array.zarr_format == 3))
    return replace(array, location=array.location.parent / 1, shape=shape, shard=shard, chunk=chunk)


def pixel_fingerprint(image: Image) -> str:
    info = image.info
    return digest(image.fingerprint(), info.shape, info.axes, info.channels, info.dtype)


def ingest_image(engine: Engine, compute: Compute, image: Image, store: Store) -> ZarrImage:
    """Ingest `image`, or finish or repair an earlier attempt, and open the copy."""
    info = image.info
    pixels = pixel_fingerprint(image)
    identity = {"source": pixels, "voxel_size_um": info.voxel_size_um}
    if not needs_work(store, IMAGE_JOB, identity, compute.overwrite):
        return open_zarr(store.location)
    before = store.record(IMAGE_JOB)
    is_other = not before or digest(before["identity"]) != digest(identity)
    if is_other and (results := store.finished()) and not compute.overwrite:
        raise VolprocError(
            f"{store.location} holds results of another image: {', '.join(results)}. "
            "Choose another store, or drop them with --overwrite."
        )
    pyramid, zarr_format = plan_pyramid(info), store.group.zarr_format
    block, shard, chunk = ingest_layout(image, compute, sharded=zarr_format == 3)
    array = NewArray(
        store.location / 0,
        info.axes,
        zarr_format,
        info.shape,
        info.dtype,
        shard,
        chunk,
        info.channels,
    )
    array = replace(array, blosc=_choose_blosc(image, array))
    with open_job(engine, compute, store, IMAGE_JOB, identity, {"source": image.name}) as job:
        own = {"volproc": _own_attributes(image, store)}
        store.group.update(lambda _: own)  # no viewer sees an image until it is whole
        if is_other:
            _withdraw_results(store)
        _write_pyramid(job, image, array, block, pyramid, pixels)
        ome = pyramid.metadata(PurePath(image.name).name, "mean", zarr_format)
        levels = [
            Level(replace(array.stored, location=store.location / level), (1.0,) * 4)
            for level in range(len(pyramid.shapes))
        ]
        ome["omero"] = display_settings(info, ZarrImage(levels, info))
        store.group.update(lambda _: store.group.wrap_ome(ome) | own)
        job.finish({"shape": info.shape})
    return open_zarr(store.location)


def _write_pyramid(
    job: Job, image: Image, array: NewArray, block: Shape, pyramid: Pyramid, pixels: str
) -> None:
    halved = _halved(array, pyramid)
    # A small copy fits the system's cache, and is cheap to checksum should the power fail before
    # it is flushed. A large one has to wait for the disk in any case.
    durable = _bytes(image) > _SMALL_IMAGE_BYTES or job.engine.kind != "threads"
    stage = array_stage(_STAGE, array, block, _Copy(image, array, halved, durable), pixels)
    if halved:
        if apart := stage_records(job.store, IMAGE_JOB).get(f"{_STAGE}-1"):
            apart.erase()  # an attempt with other blocks wrote level 1 in a stage of its own
        setup = halved.metadata_file()
        stage = replace(
            stage,
            fingerprint=digest(stage.fingerprint, *map(bytes.decode, setup.values())),
            outputs=[*stage.outputs, halved.location],
            setup=stage.setup | setup,
        )
    shapes = pyramid.shapes[2 if halved else 1 :]
    write_levels(job, stage, job.run(stage), halved or array, shapes, durable=durable)


def _own_attributes(image: Image, store: Store) -> dict[str, Any]:
    own = {"format_version": FORMAT_VERSION, "rgb": image.info.rgb}
    if isinstance(image, ZarrImage) or (isinstance(image, SeriesImage) and image.series.files):
        # So that a collection does not count an image and its copy as two.
        return own | {"ingested_from": store.link_to(Location.of(image.name), store.location)}
    return own


def _withdraw_results(store: Store) -> None:
    """Results of the image that was here must not be shown over the new one."""
    for name in store.finished():
        record = store.record(name) or {}
        (store.work(name) / "result.json").write_json(record | {"finished": None})
        store.retract(name, record["tables"])


def content_fingerprint(image: Image) -> str:
    """Like `image.fingerprint()`, but an ingested image keeps it when it is copied or repaired."""
    if not isinstance(image, ZarrImage) or image.group is None:
        return image.fingerprint()
    store = Store(image.group)
    records = stage_records(store, IMAGE_JOB).get(_STAGE)
    if records is None or image.location.is_http:
        return image.fingerprint()
    files = sorted((file.key, file.checksum) for _, file in records.files() if file.key[:2] == "0/")
    present = {f"0/{key}" for key in image.array.location.keys()}  # noqa: SIM118
    if missing := [key for key, _ in files if key not in present]:
        raise VolprocError(
            f"{store.location / missing[0]} is missing, so part of the image would read as zeros. "
            "Ingest the original into this store again to repair it. If you erased that part on "
            f"purpose, delete {store.work(IMAGE_JOB)}."
        )
    if len(present) > len(files) + 1 or records.suspect_blocks():
        return image.fingerprint()
    return digest(files, image.info.shape)
