"""Runs a recipe on a miniature of its source, and scales the time and the disk that it took."""

from __future__ import annotations

import math
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from volproc.engine.engine import EmbeddedEngine
from volproc.engine.job import stage_records
from volproc.engine.progress import quietly
from volproc.io.image import Image
from volproc.io.regions import Regions
from volproc.io.store import IMAGE_JOB, Store
from volproc.ops.miniature import Sampler, piece_shape
from volproc.ops.target import Reading, Target
from volproc.recipes.parts.needs import must_ingest
from volproc.recipes.parts.request import Order, Request

_GROWTH = 8
_SPECK_PX = 64
_MAX_BLOCKS = 2000
_ONCE = ("survey", "metadata")
"""Stages that take as long for any volume."""
_IN_COORDINATOR = ("table", "tables")


@dataclass
class Cost:
    """Of the whole image, on one core."""

    seconds: dict[str, float] = field(default_factory=dict)
    """By stage. "start" is all that lies outside the stages."""
    disk_bytes: dict[str, int] = field(default_factory=dict)
    sampled_voxels: int = 0
    device: str = "cpu"

    def seconds_on(self, workers: int, blocks: int) -> float:
        """`blocks` is how many the longest stage has: the last of them leave workers idle."""
        at_once = blocks / math.ceil(blocks / workers)
        return sum(s if is_serial(name) else s / at_once for name, s in self.seconds.items())


def is_serial(stage: str) -> bool:
    return stage in ("start", "metadata", *_IN_COORDINATOR) or stage.endswith("-join")


def _trial(module: ModuleType) -> str:
    """What a recipe is tried on: "pieces" of an image, the "whole" of it, or "none".

    With none, its time is that of ingest and of reading the image once.
    """
    return getattr(module, "TRIAL", "pieces")


class _Checked(Exception):
    pass


class _DryRequest(Request):
    def make(self, *work: Any, **options: Any) -> NoReturn:
        if options.get("channel") is None:
            self.channel()
        raise _Checked


def check_request(
    module: ModuleType, order: Order, target: Target, regions: Regions | None
) -> None:
    """Raise what the recipe would raise before it began."""
    with closing(EmbeddedEngine(1)) as engine, suppress(_Checked):
        module.run(_DryRequest(order, target, engine, regions))


def rehearse(
    module: ModuleType, order: Order, target: Target, regions: Regions | None, budget_s: float
) -> Cost:
    """Try larger and larger miniatures while there is time. The last one gives the answer."""
    image, deadline = target.image, time.monotonic() + budget_s
    shape, by_stack = image.info.shape, _trial(module) == "whole"
    sampler = Sampler(image, shape if by_stack else piece_shape(image), regions)
    run = partial(_run, module, order, with_ingest=must_ingest(target))
    if by_stack:
        run(sampler.miniature(1))
        return run(sampler.miniature(1))
    # A speck shows what does not grow with the volume: first with the imports, then without.
    speck = sampler.miniature(1).corner(_SPECK_PX)
    cold, warm = run(speck), run(speck)
    most = len(sampler.boxes)
    if block := order.compute.block_for(shape):
        most = min(most, max(_MAX_BLOCKS * math.prod(block) // sampler.boxes[0].size, 1))
    count, more = 0, 1
    while more > 1.5 * count:
        started, count = time.monotonic(), more
        cost = run(sampler.miniature(count))
        once_s = sum(cost.seconds.get(name, 0) for name in _ONCE)
        piece_s = max(time.monotonic() - started - once_s, 1e-3) / count
        more = min(_GROWTH * count, most, int((deadline - time.monotonic() - once_s) / piece_s))
    for name in cost.seconds.keys() - {"start", *_ONCE}:
        scale = math.prod(shape) / cost.sampled_voxels
        scale *= 1 if name.startswith("ingest") else sampler.share
        # Where the speck's tile is most of its cost, that is not overhead.
        overhead_s = min(warm.seconds.get(name, 0), cost.seconds[name]) * (name != "predict")
        cost.seconds[name] = overhead_s + (cost.seconds[name] - overhead_s) * scale
        empty_bytes = min(warm.disk_bytes.get(name, 0), cost.disk_bytes[name]) * is_serial(name)
        cost.disk_bytes[name] = round(empty_bytes + (cost.disk_bytes[name] - empty_bytes) * scale)
    # The miniature was read from memory and from a local disk.
    if must_ingest(target) or "://" in image.name:
        cost.seconds["read"] = sampler.whole_read_s
    if _trial(module) == "none":
        cost.seconds["profile"] = sampler.whole_read_s
    cost.seconds["start"] += max(sum(cold.seconds.values()) - sum(warm.seconds.values()), 0)
    return cost


def _run(module: ModuleType, order: Order, miniature: Image, *, with_ingest: bool) -> Cost:
    compute = replace(order.compute, workers=1, scheduler=None, cluster=None, overwrite=False)
    cost = Cost(sampled_voxels=math.prod(miniature.info.shape))
    with (
        tempfile.TemporaryDirectory(prefix="volproc-plan-") as folder,
        closing(EmbeddedEngine(1)) as engine,
        quietly(),
    ):
        store = Store.for_output(folder, 3)
        request = Request(
            replace(order, compute=compute), Target(miniature, store, Reading()), engine
        )
        started, started_cpu = time.perf_counter(), time.process_time()
        if _trial(module) == "none":
            request.target.stored_image(engine, compute)
        else:
            cost.device = module.run(request).summary.get("device", "cpu")
        outside_s = took_s = time.perf_counter() - started
        # Decoding has threads of its own, which find no idle core in a real run.
        busy_cores = max((time.process_time() - started_cpu) / took_s, 1)
        for name in store.begun():
            for stage, records in stage_records(store, name).items():
                outside_s -= records.seconds
                if with_ingest or name != IMAGE_JOB:
                    cost.seconds[stage] = records.seconds * (1 if is_serial(stage) else busy_cores)
                    cost.disk_bytes[stage] = sum(file.size for _, file in records.files())
    cost.seconds["start"] = max(outside_s, 0)
    return cost
