"""How the main job grows with the volume, the workers, the objects and the blocks.

    python benchmarks/scale.py FOLDER growth workers plan serial huge objects blocks

Large stores are made of links to the shards of one simulated nerve, so they take no disk, and are
read from the page cache. Their blocks repeat, but each is computed.
"""

import argparse
import itertools
import json
import math
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from harness import VOLPROC, Timing, print_table, time_process
from main_job import stored

import volproc
from volproc.engine.claim import open_job
from volproc.engine.cluster_file import ClusterFile, Jobs
from volproc.engine.compute import Compute
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid, Box
from volproc.io.pyramid import plan_pyramid
from volproc.io.store import Store
from volproc.recipes.parts.rehearsal import is_serial

BLEBS = ("blebs", "--model", "starter")


def tiled(seed: Path, times: tuple[int, int, int]) -> Path:
    """`seed` repeated along z, y and x. Its coarser levels exist, but hold nothing."""
    store = seed.with_name(f"{seed.name.partition('.')[0]}-{'x'.join(map(str, times))}.ome.zarr")
    if (store / "zarr.json").exists():
        return store
    info = volproc.open(seed).image.info
    pyramid = plan_pyramid(replace(info, shape=(1, *map(int, np.multiply(info.shape[1:], times)))))
    array = json.loads((seed / "0/zarr.json").read_text())
    for level, shape in enumerate(pyramid.shapes):
        (store / str(level)).mkdir(parents=True, exist_ok=True)
        (store / f"{level}/zarr.json").write_text(json.dumps(array | {"shape": shape[1:]}))
    counts = np.floor_divide(info.shape[1:], array["chunk_grid"]["configuration"]["chunk_shape"])
    for cell in itertools.product(range(counts[0]), *map(range, (counts * times)[1:])):
        shard = store.joinpath("0/c", *map(str, cell))
        shard.parent.mkdir(parents=True, exist_ok=True)
        shard.symlink_to(seed.resolve().joinpath("0/c", *map(str, np.mod(cell, counts))))
    for layer in range(counts[0], counts[0] * times[0]):
        (store / f"0/c/{layer}").symlink_to(str(layer % counts[0]))
    ome = {"version": "0.5", **pyramid.metadata(store.name, "mean", 3)}
    group = {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}}
    (store / "zarr.json").write_text(json.dumps(group))
    return store


def run(store: Path, *command: object) -> tuple[Timing, dict, Path]:
    output = store.with_suffix(".out")
    shutil.rmtree(output, ignore_errors=True)
    timing = time_process(*VOLPROC, *command, store, "-o", output, "--json")
    return timing, json.loads(timing.output), output


def main_job(nerve: Path, times: tuple[int, int, int], *options: object) -> dict:
    store = tiled(nerve, times)
    timing, summary, output = run(store, "run", *BLEBS, *options)
    stages = volproc.open(output).results["blebs"].record["stage_seconds"]
    return {
        "work": " ".join(["run", *map(str, options)]),
        "Gvox": math.prod(volproc.open(store).shape) / 1e9,
        "s": timing.seconds,
        "peak GB": timing.peak_gb,
        "objects": summary["count"],
        "disk MB": sum(path.stat().st_size for path in output.rglob("*") if path.is_file()) / 1e6,
        "join and table s": sum(seconds for name, seconds in stages.items() if is_serial(name)),
    }


def planned(nerve: Path, times: tuple[int, int, int]) -> dict:
    timing, plan, _ = run(tiled(nerve, times), "plan", *BLEBS, "--workers", 2)
    return {
        "work": "plan",
        "Gvox": plan["voxels"] / 1e9,
        "s": timing.seconds,
        "planned s": plan["seconds"],
        "planned worker GB": plan["worker_memory_bytes"] / 1e9,
        "disk MB": plan["disk_bytes"] / 1e6,
    }


def growth(nerve: Path) -> Iterator[dict]:
    for times in ((1, 1, 1), (5, 2, 1)):
        yield main_job(nerve, times, "--workers", 2)


def workers(nerve: Path) -> Iterator[dict]:
    """One worker is held to one core, or its decoding would borrow the other."""
    process, cores = psutil.Process(), psutil.Process().cpu_affinity()
    for times, count in itertools.product([(2, 1, 1), (5, 2, 1)], (1, 2)):
        process.cpu_affinity(cores[:count])
        yield main_job(nerve, times, "--workers", count)
    process.cpu_affinity(cores)


def plan(nerve: Path) -> Iterator[dict]:
    yield planned(nerve, (5, 2, 1))
    yield planned(nerve, (47, 20, 20))


def huge(nerve: Path) -> Iterator[dict]:
    yield main_job(nerve, (10, 2, 2), "--workers", 2)


def objects(nerve: Path) -> Iterator[dict]:
    """Up to ten million specks of two voxels, on processes, so the coordinator is seen alone."""
    mask = np.zeros((16, 1024, 1024), np.uint8)
    mask[1::4, 2::5, 3::5] = mask[2::4, 2::5, 3::5] = 1
    seed = nerve.with_name("specks.ome.zarr")
    volproc.ingest(mask, seed, block=mask.shape)
    cluster = nerve.with_name("local.toml")
    cluster.write_text('kind = "local"\n[cpu]\ncores = 2\n')
    for layers in (2, 15):
        timing, summary, _ = run(tiled(seed, (layers, 2, 2)), "label", "--cluster", cluster)
        assert summary["count"] == 4 * layers * int(mask.sum()) // 2
        yield {
            "work": "label",
            "objects": summary["count"],
            "s": timing.seconds,
            "peak GB": timing.peak_gb,
            "coordinator GB": timing.own_peak_gb,
        }


def _next_to_nothing(box: Box) -> Outcome:
    return Outcome(value=True if box.start[0] % 100 == 0 else None)


def _a_blocks_time(box: Box) -> Outcome:
    time.sleep(0.4)  # long enough to be sent alone, so that a block is a batch
    return Outcome(value=True)


def _on_processes(folder: Path, task: object, blocks: int, jobs: Jobs) -> dict:
    """This process holds the scheduler, so its time and its memory are the coordinator's."""
    from volproc.engine.own_cluster import OwnCluster

    shutil.rmtree(folder, ignore_errors=True)
    engine, process = OwnCluster(ClusterFile("local", cpu=jobs)), psutil.Process()
    with open_job(engine, Compute(), Store.for_output(folder, 3), "blocks", {}, {}) as job:
        job.run(Stage("warm", BlockGrid((100,), (1,)), task, ""))
        before_bytes, started_cpu = process.memory_info().rss, time.process_time()
        job.run(Stage("blocks", BlockGrid((blocks,), (1,)), task, ""))
        took_cpu, after_bytes = time.process_time() - started_cpu, process.memory_info().rss
    engine.close()
    return {
        "work": f"{blocks:,} blocks",
        "coordinator ms a block": 1000 * took_cpu / blocks,
        "coordinator GB": after_bytes / 1e9,
        "growth MB": (after_bytes - before_bytes) / 1e6,
    }


def blocks(nerve: Path) -> Iterator[dict]:
    yield _on_processes(nerve.with_name("blocks.zarr"), _next_to_nothing, 10**6, Jobs(cores=2))


def serial(nerve: Path) -> Iterator[dict]:
    """Sleeping tasks on 4 workers of 17 threads, marked as GPU workers only to have so many."""
    jobs = Jobs(cores=64, gpus=4)
    yield _on_processes(nerve.with_name("blocks.zarr"), _a_blocks_time, 2000, jobs)


PARTS = {part.__name__: part for part in (growth, workers, plan, serial, huge, objects, blocks)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.parts:
        print_table(list(PARTS[name](stored(args.folder, "nerve"))))
        sys.stdout.flush()
