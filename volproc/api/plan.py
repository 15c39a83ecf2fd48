"""`plan`: what a run would need, without running it."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from volproc.api import verb
from volproc.api.each import member_target
from volproc.api.run import find_work, place_order
from volproc.engine.cluster_file import read_cluster_file
from volproc.engine.engine import start_engine
from volproc.errors import VolprocError
from volproc.grid import spread_indices
from volproc.io.collection import Member
from volproc.io.location import Location, Place
from volproc.io.regions import open_regions
from volproc.io.store import Store
from volproc.io.zarr_group import ZarrGroup
from volproc.models.file import Model
from volproc.ops.notebook import Facts
from volproc.ops.target import Reading, Target
from volproc.recipes.parts.needs import (
    Room,
    disk_problem,
    free_bytes,
    memory_problems,
    process_bytes,
    require_device,
    steps_of,
)
from volproc.recipes.parts.parameters import read_recipe
from volproc.recipes.parts.rehearsal import check_request, is_serial, rehearse
from volproc.recipes.parts.request import Order

_BUDGET_S = 15.0
_OPENED_MEMBERS = 32
_REHEARSED_MEMBERS = 3


@verb
def plan(
    recipe: str | os.PathLike[str],
    source: Any,
    output: Place | None = None,
    *,
    model: str | os.PathLike[str] | Model | None = None,
    channel: int | str | None = None,
    parameters: Mapping[str, Any] | None = None,
    name: str | None = None,
    region: Any = None,
    mask: Any = None,
    series: int | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
    ngff: str = "0.5",
    **compute: Any,
) -> dict[str, Any]:
    """Estimate what `run` would take with the same arguments. No store changes, and no job starts.

    The recipe runs here, on one core, on real pieces from all over the source.

    Returns
    -------
    dict
        `blocks`, `workers`, `worker_memory_bytes`, `disk_bytes`, `seconds`, `stages`, and `fits`,
        with the `problems` that say why not.
    """
    module, order = place_order(read_recipe(recipe), model, channel, parameters, name, compute)
    reading = Reading(series, axes, voxel_size_um)
    members, as_study = find_work(module, order, source, output, reading, region, mask)
    planner = _Planner(module, order, _room_for(order), region, mask)
    if members is None:
        target = Target.open(source, output, reading, ngff)
        found, store = planner.image(target, _BUDGET_S), target.store
    else:
        found = planner.collection(members, output, reading, ngff, as_study)
        store = Store(ZarrGroup(Location.of(source if output is None else output), 3))
    if found["disk_bytes"] and (problem := disk_problem(store, found["disk_bytes"])):
        found["problems"].append(problem)
    about = {
        "recipe": order.recipe,
        "store": str(store.location),
        "workers": planner.room.workers,
        "disk_free_bytes": free_bytes(store.location),
        "fits": not found["problems"],
    }
    return Facts("Plan", about | found)


def _room_for(order: Order) -> Room:
    """A cluster file is only read, so it can be planned for on any machine."""
    if order.compute.cluster:
        from volproc.engine.own_cluster import capacity, require_gpu_jobs

        file = read_cluster_file(order.compute.cluster)
        require_gpu_jobs(file, order.compute.device)
        return Room(file.kind, *capacity(file))
    with start_engine(order.compute) as engine:
        require_device(order, engine)
        return Room.of(engine)


class _Planner:
    def __init__(
        self, module: ModuleType, order: Order, room: Room, region: Any, mask: Any
    ) -> None:
        if room.kind != "threads" and order.compute.device != "cpu":  # the trial runs here
            order = replace(order, compute=replace(order.compute, device="auto"))
        self._module, self._order, self.room = module, order, room
        self._region, self._mask = region, mask

    def image(self, target: Target, budget_s: float | None) -> dict[str, Any]:
        """With no budget, only what needs no pixels."""
        order, room = self._order, self.room
        regions = open_regions(target.image, self._region, self._mask)
        check_request(self._module, order, target, regions)
        steps = steps_of(order, target)
        found: dict[str, Any] = {
            "voxels": math.prod(target.image.info.shape),
            "blocks": sum(len(step.grid) for step in steps),
            "stages": {s.name: {"blocks": len(s.grid), "block": s.grid.block} for s in steps},
            "worker_memory_bytes": process_bytes(order)
            + max((step.task_bytes for step in steps), default=0),
            "problems": memory_problems(order, steps, room),
            "notes": [],
            **dict.fromkeys(("seconds", "serial_seconds", "disk_bytes")),
        }
        if record := target.store.record(order.name):
            state = "finished" if record["finished"] else "begun"
            found["notes"].append(
                f"The store has a result {order.name!r}, {state}. A run takes from it what still "
                "holds; these figures are for all of the work."
            )
        if budget_s is None:
            return found
        try:
            cost = rehearse(self._module, order, target, regions, budget_s)
        except VolprocError as error:
            found["notes"].append(
                f"No time or disk is estimated, as a trial on a sample failed. {error}"
            )
            return found
        for name, seconds in cost.seconds.items():
            stage = found["stages"].setdefault(name.partition("-")[0], {})
            stage["core_seconds"] = round(stage.get("core_seconds", 0) + seconds, 3)
            stage["disk_bytes"] = stage.get("disk_bytes", 0) + cost.disk_bytes.get(name, 0)
        most_blocks = max((len(step.grid) for step in steps), default=1)
        if room.kind != "threads":
            found["notes"].append(
                f"The time is for {room.workers:,} workers as fast as one here, on {cost.device}, "
                "with storage that keeps up and no wait in a queue."
            )
        return found | {
            "seconds": round(cost.seconds_on(room.workers, most_blocks), 2),
            "serial_seconds": round(sum(s for n, s in cost.seconds.items() if is_serial(n)), 2),
            "disk_bytes": sum(cost.disk_bytes.values()),
            "sampled_voxels": cost.sampled_voxels,
        }

    def collection(
        self,
        members: list[Member],
        output: Place | None,
        reading: Reading,
        ngff: str,
        as_study: bool,
    ) -> dict[str, Any]:
        """Some members are opened and a few are tried. The rest are taken to be like them."""
        targets, plans, notes = [], [], []
        for member in (members[i] for i in spread_indices(len(members), _OPENED_MEMBERS)):
            try:  # a study keeps no store for a stack, but a trial of one stack does
                target = member_target(member, output, reading, ngff)
                plans.append(self.image(target, None))
                targets.append(target)
            except VolprocError as error:
                notes.append(f"{member.name} would fail: {error}")
        if not plans:
            raise VolprocError(notes[0])
        tried = [
            self.image(targets[i], _BUDGET_S / _REHEARSED_MEMBERS)
            for i in spread_indices(len(targets), _REHEARSED_MEMBERS)
        ]
        weight = len(members) / (len(plans) + len(notes))
        voxels = round(weight * sum(one["voxels"] for one in plans))
        found = {
            "sources": len(members),
            "voxels": voxels,
            "blocks": len(members) if as_study else round(weight * sum(p["blocks"] for p in plans)),
            "stages": {},
            "worker_memory_bytes": max(one["worker_memory_bytes"] for one in plans),
            "problems": list(dict.fromkeys(p for one in plans + tried for p in one["problems"])),
            "notes": list(dict.fromkeys(notes + [note for one in tried for note in one["notes"]])),
            **dict.fromkeys(("seconds", "serial_seconds", "disk_bytes")),
        }
        if not (timed := [one for one in tried if one["seconds"] is not None]):
            return found

        def whole(parts: list[float]) -> float:
            """From the last, if the first had to import what the others found loaded."""
            kept = slice(len(timed) > 1, None)
            return sum(parts[kept]) * voxels / sum(one["voxels"] for one in timed[kept])

        def stage_s(name: str) -> list[float]:
            return [one["stages"][name]["core_seconds"] for one in timed]

        if as_study:  # its stacks are not stored, and are shared out among the workers
            tables = whole([one["stages"]["tables"]["disk_bytes"] for one in timed])
            seconds = whole(stage_s("findings")) / min(self.room.workers, len(members))
            return found | {"seconds": round(seconds, 2), "disk_bytes": round(tables)}
        seconds, serial_s, disk_bytes = (
            whole([one[key] for one in timed])
            for key in ("seconds", "serial_seconds", "disk_bytes")
        )
        return found | {
            "seconds": round(seconds, 2),
            "serial_seconds": round(serial_s, 2),
            "disk_bytes": round(disk_bytes),
        }
