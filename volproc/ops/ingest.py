"""Copies any image into OME-Zarr, with a pyramid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from volproc.engine.compute import Compute
from volproc.engine.engine import Engine
from volproc.engine.job import needs_work, open_job, stage_records
from volproc.engine.stage import Outcome
from volproc.errors import VolprocError
from volproc.grid import Box, Shape, round_up
from volproc.io.fingerprint import digest
from volproc.io.image import Image, ImageInfo
from volproc.io.omezarr import ZarrImage, open_zarr
from volproc.io.pyramid import plan_pyramid
from volproc.io.store import FORMAT_VERSION, IMAGE_JOB, Store
from volproc.io.zarr_array import NewArray, dividing_chunk
from volproc.ops.pyramid import array_stage, default_block, default_chunk, write_levels

_BLOCK_BYTES = 2**27
_SHARD_SIDE_PX = 2048
_STAGE = "ingest"


@dataclass(frozen=True)
class _Copy:
    image: Image
    array: NewArray

    def __call__(self, box: Box) -> Outcome:
        files = {}
        for channel, values in enumerate(self.image.read_channels(box)):
            files |= self.array.encode([(box, values)], channel)
        return Outcome(files)


def ingest_layout(image: Image, compute: Compute) -> tuple[Shape, Shape, Shape]:
    """The block, the shard and the chunk. A block is whole grains, so each is decoded once."""
    info = image.info
    chunk = default_chunk(info.shape)
    if block := compute.block_for(info.shape):
        return block, block, dividing_chunk(block, chunk)
    max_voxels = _BLOCK_BYTES // (info.dtype.itemsize * info.channels)
    height, width = (round_up(g, c) for g, c in zip(image.grain[2:], chunk[2:], strict=True))
    depth = chunk[1]
    while depth > image.grain[1] and depth * height * width > 2 * max_voxels:
        depth //= 2
    chunk = (1, depth, *chunk[2:])
    unit = (1, round_up(image.grain[1], depth), height, width)
    block = default_block(info.shape, unit, max_voxels)
    sides = [
        side if side <= _SHARD_SIDE_PX else round_up(side, _SHARD_SIDE_PX) for side in block[2:]
    ]
    return (*block[:2], *sides), (*block[:2], *(min(s, _SHARD_SIDE_PX) for s in sides)), chunk


def pixel_fingerprint(image: Image) -> str:
    info = image.info
    return digest(image.fingerprint(), info.shape, info.axes, info.channels, info.dtype)


def ingest_image(engine: Engine, compute: Compute, image: Image, store: Store) -> ZarrImage:
    """Ingest `image`, or finish or repair an earlier attempt, and open the copy."""
    info = image.info
    pixels = pixel_fingerprint(image)
    identity = {"source": pixels, "voxel_size_um": info.voxel_size_um}
    if needs_work(store, IMAGE_JOB, identity, compute.overwrite):
        block, shard, chunk = ingest_layout(image, compute)
        pyramid, zarr_format = plan_pyramid(info), store.group.zarr_format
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
        with open_job(engine, compute, store, IMAGE_JOB, identity, {"source": image.name}) as job:
            own = {"volproc": {"format_version": FORMAT_VERSION, "rgb": info.rgb}}
            store.group.update(lambda _: own)
            stage = array_stage(_STAGE, array, block, _Copy(image, array), pixels)
            write_levels(job, stage, job.run(stage), array, pyramid.shapes[1:])
            ome = pyramid.metadata(image.name.rpartition("/")[2], "mean", zarr_format)
            ome["omero"] = _display_settings(info)
            store.group.update(lambda _: store.group.wrap_ome(ome) | own)
            job.finish({"shape": info.shape})
    return open_zarr(store.location)


def _display_settings(info: ImageInfo) -> dict[str, Any]:
    top = float(np.iinfo(info.dtype).max) if info.dtype.kind in "iu" else 1.0
    window = {"min": 0.0, "max": top, "start": 0.0, "end": top}
    names = info.channel_names or [""] * info.channels
    return {"channels": [{"label": name, "color": "FFFFFF", "window": window} for name in names]}


def content_fingerprint(image: Image) -> str:
    """Like `image.fingerprint()`, but an ingested image keeps it when it is copied or repaired."""
    if not isinstance(image, ZarrImage) or image.group is None:
        return image.fingerprint()
    store = Store(image.group)
    records = stage_records(store, IMAGE_JOB).get(_STAGE)
    if records is None or image.location.url.startswith("http"):
        return image.fingerprint()
    files = sorted((file.key, file.checksum) for _, file in records.files())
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
