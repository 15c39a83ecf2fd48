"""What a run needs in blocks, memory and disk, and whether that can be had."""

from __future__ import annotations

import math
import shutil
from dataclasses import dataclass, replace

import numpy as np

from volproc.engine.cluster_file import BATCH_SYSTEMS
from volproc.engine.engine import Engine
from volproc.engine.job import stage_records, too_many_blocks
from volproc.engine.progress import size_text
from volproc.errors import VolprocError
from volproc.grid import BlockGrid, Box
from volproc.io.image import Image
from volproc.io.location import Location
from volproc.io.omezarr import ZarrImage
from volproc.io.pyramid import plan_pyramid
from volproc.io.store import IMAGE_JOB, Store
from volproc.io.zarr_array import NewArray
from volproc.ops.device import find_device
from volproc.ops.ingest import ingest_layout
from volproc.ops.label import label_grid
from volproc.ops.miniature import Sampler, piece_shape
from volproc.ops.pyramid import default_chunk
from volproc.ops.target import Target
from volproc.recipes import recipe_module
from volproc.recipes.parts.request import Order

_PROCESS_BYTES = 200 * 2**20
_TORCH_BYTES = 500 * 2**20
WINDOW_BYTES = 400 * 2**20
"""What the MIMO U-Net holds while it computes one tile."""
_SAMPLED_PIECES = 4


@dataclass(frozen=True)
class Step:
    """A stage that visits the whole volume."""

    name: str
    grid: BlockGrid
    bytes_a_voxel: float
    fixed_bytes: int = 0

    @property
    def task_bytes(self) -> int:
        return int(self.grid.box(0).size * self.bytes_a_voxel) + self.fixed_bytes


@dataclass(frozen=True)
class Room:
    """Where a run is to compute."""

    kind: str
    workers: int
    worker_bytes: int | None

    @classmethod
    def of(cls, engine: Engine) -> Room:
        return cls(engine.kind, engine.workers, engine.worker_memory_bytes())


def must_ingest(target: Target) -> bool:
    return not isinstance(target.image, ZarrImage) and not (
        (target.store.record(IMAGE_JOB) or {}).get("finished")
    )


def steps_of(order: Order, target: Target) -> list[Step]:
    image, compute = target.image, order.compute
    info, steps = image.info, []
    if not isinstance(image, ZarrImage):
        block, _, chunk = ingest_layout(image, replace(compute, block=None))
        if must_ingest(target):  # its pixels, their chunks, and their compressed copy
            steps.append(
                Step(
                    "ingest", BlockGrid(info.shape, block), 3 * info.dtype.itemsize * info.channels
                )
            )
        image = _AsStored(image, chunk)
    own_steps = getattr(recipe_module(order.recipe), "steps", None)
    return steps + (own_steps(order, image) if own_steps else [label_step(order, image)])


def label_step(order: Order, image: Image) -> Step:
    return Step("label", label_grid(image, order.compute), 2 * image.info.dtype.itemsize + 2)


class _AsStored(Image):
    """An image with the chunks that ingest will give it, which decide the later blocks."""

    def __init__(self, image: Image, chunk: tuple[int, ...]) -> None:
        self.name, self.info, self.grain, self._image = image.name, image.info, chunk, image

    def read(self, box: Box, channel: int) -> np.ndarray:
        return self._image.read(box, channel)

    def fingerprint(self) -> str:
        return self._image.fingerprint()


def process_bytes(order: Order) -> int:
    return _PROCESS_BYTES + _TORCH_BYTES * (order.model is not None)


def memory_problems(order: Order, steps: list[Step], room: Room) -> list[str]:
    problems = [problem for step in steps if (problem := too_many_blocks(step.grid))]
    for step in steps if room.worker_bytes else ():
        # Threads share a process and its memory, and a few blocks keep only a few of them busy.
        sharing = room.workers if room.kind == "threads" else 1
        needed = process_bytes(order) + min(sharing, len(step.grid)) * step.task_bytes
        if needed > (there := sharing * (room.worker_bytes or 0)):
            where, remedy = (
                ("this machine", "fewer --workers")
                if room.kind == "threads"
                else ("a worker", "more memory for each core")
            )
            block = " × ".join(map(str, step.grid.box(0).shape[1:]))
            problems.append(
                f"The {step.name} stage needs about {size_text(needed)} of memory with blocks of "
                f"{block}, and {where} has {size_text(there)}. Use a smaller --block, or {remedy}."
            )
    return problems


def free_bytes(location: Location) -> int | None:
    """None for a URL."""
    if location.path is None:
        return None
    return shutil.disk_usage(
        next(p for p in (location.path, *location.path.parents) if p.exists())
    ).free


def disk_problem(store: Store, needed: float) -> str | None:
    free = free_bytes(store.location)
    if free is None or needed <= free:
        return None
    stages = (records for name in store.begun() for records in stage_records(store, name).values())
    needed -= sum(file.size for records in stages for _, file in records.files())
    if needed <= free:  # the run is being resumed
        return None
    return (
        f"{store.location} needs about {size_text(needed)}, and its disk has {size_text(free)} "
        "free. Free some space, or choose another place with -o."
    )


def ingested_bytes(image: Image, *, compressed: bool) -> int:
    """The size of an image's store. How well it compresses is measured on a few pieces."""
    info = image.info
    voxels = sum(map(math.prod, plan_pyramid(info).shapes))
    if not compressed:
        return voxels * info.dtype.itemsize * info.channels
    sample = Sampler(image, piece_shape(image)).miniature(_SAMPLED_PIECES)
    shape, whole = sample.info.shape, Box.of(sample.info.shape)
    chunk = default_chunk(shape)
    shard = whole.coarsen(chunk).scale(chunk).shape
    array = NewArray(Location("sample"), "TZYX", 3, shape, info.dtype, shard, chunk)
    files = (array.encode([(whole, values)]) for values in sample.read_channels(whole))
    return sum(len(data) for encoded in files for data in encoded.values()) * voxels // whole.size


def refuse_what_cannot_fit(order: Order, target: Target, engine: Engine) -> None:
    """Raise before anything is written. It reads pixels only if the disk may be too small."""
    problems: list[str | None] = [*memory_problems(order, steps_of(order, target), Room.of(engine))]
    store, image = target.store, target.image
    if must_ingest(target) and disk_problem(store, ingested_bytes(image, compressed=False)):
        problems.append(disk_problem(store, ingested_bytes(image, compressed=True)))
    if problem := next(filter(None, problems), None):
        raise VolprocError(problem)
    require_device(order, engine)


def require_device(order: Order, engine: Engine) -> None:
    device = order.compute.device
    # A cluster file was checked when it was read: its GPU jobs may be hours in coming.
    if order.model and device.startswith("cuda") and engine.kind not in BATCH_SYSTEMS:
        find_device(engine, device)
