"""The main job and labelling beside the peers, each timed as a whole process."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import dask.array
import numpy as np
from harness import HERE, VOLPROC, Timing, time_process

import volproc
from volproc.api.bench import BLEBNET_MULTIPLY_ADDS_A_VOXEL, multiply_adds_per_s, read_voxels_per_s
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine
from volproc.io.image import Channel
from volproc.ops.intensity import survey_tissue
from volproc.simulate.nerve import simulate_nerve

SHAPE = (128, 2048, 2048)
NERVES = {
    "nerve": {"seed": 9001, "course": "s", "rim_photons": 60, "stripes": 0.15},
    "solid": {"seed": 9002, "solid": True, "rim_photons": 100, "fibre_contrast": 0.25},
}


def stored(folder: Path, name: str, axons: Path | None = None) -> Path:
    """Make an input, unless an earlier run has."""
    store = folder / f"{name}.ome.zarr"
    if store.exists():
        return store
    if name == "axons":
        planes = np.asarray(volproc.open(axons)[: SHAPE[0]])
        mirrored = np.pad(planes, [(0, 0), *((0, side) for side in planes.shape[1:])], "symmetric")
        source = dask.array.tile(dask.array.from_array(mirrored), (1, 4, 4))[
            :, : SHAPE[1], : SHAPE[2]
        ]
    elif name == "mask":
        truth = volproc.open(simulate_nerve(shape=SHAPE, seed=9003, blebs_per_mvox=40).labels)
        source = (truth.to_dask() > 0).astype(np.uint8)
    else:
        source = simulate_nerve(shape=SHAPE, **NERVES[name]).image
    volproc.ingest(source, folder / "making")
    return (folder / "making").rename(store)


def ours(store: Path, *command: object, keep: bool = False) -> Timing:
    output = store.with_suffix(".out")
    if not keep:
        shutil.rmtree(output, ignore_errors=True)
    return time_process(*VOLPROC, *command, store, "-o", output, "--json")


def peer(name: str, store: Path, model: str | None, limit_s: float) -> Timing:
    output = store.with_suffix(".peer.zarr")
    shutil.rmtree(output, ignore_errors=True)
    job = {"array": str(store / "0"), "output": str(output), "model": model}
    if model:
        volume = volproc.open(store)
        intensity = survey_tissue(Channel(volume.image)).intensity
        darkest = float(np.percentile(volume.level(3), 1))
        empty_level = darkest + 0.1 * (intensity.centre - darkest)
        job |= {"centre": intensity.centre, "spread": intensity.spread, "empty_level": empty_level}
    # Small tiles skip more of the space round a nerve, and large ones spend less on their halo.
    job["tile_px"] = 256 if store.name.startswith("nerve") else 512
    store.with_suffix(".json").write_text(json.dumps(job))
    script = HERE / "bleb_peers.py"
    return time_process(sys.executable, script, name, store.with_suffix(".json"), limit_s=limit_s)


def race(store: Path, peers: list[str]) -> dict[str, Timing]:
    """A peer is stopped once it is slower than one that has finished."""
    timings: dict[str, Timing] = {}
    for name in peers:
        best_s = min((timing.seconds for timing in timings.values()), default=np.inf)
        timings[name] = peer(name, store, "starter", best_s)
    return timings


def row(
    work: str, timing: Timing, peers: dict[str, Timing], limit_mvox_s: float, limit: str
) -> dict:
    mvox_s = float(np.prod(SHAPE)) / 1e6 / timing.seconds
    best = min(peers.values(), key=lambda other: other.seconds)
    share = json.loads(timing.output).get("screened_share")
    return {
        "work": work,
        "s": timing.seconds,
        "Mvox/s": mvox_s,
        "peak GB": timing.peak_gb,
        "against": ", ".join(
            f"{n} {'' if t.finished else '>'}{t.seconds:.1f} s" for n, t in peers.items()
        ),
        "ratio": best.seconds / timing.seconds,
        "screened out": "" if share is None else f"{share:.1%}",
        "share of limit": f"{mvox_s / limit_mvox_s:.0%} of {limit}",
    }


def limits_mvox_s(store: Path) -> tuple[float, float]:
    """What reading alone allows, and what the matrix-multiply rate allows BlebNet."""
    with start_engine(Compute()) as engine:
        multiply_adds = sum(engine.gather(multiply_adds_per_s, range(engine.workers)))
        read = read_voxels_per_s(engine, volproc.open(store).image)
    return read / 1e6, multiply_adds / BLEBNET_MULTIPLY_ADDS_A_VOXEL / 1e6


def blebs(store: Path, peers: list[str]) -> Iterator[dict]:
    name, run = store.name.split(".")[0], ("run", "blebs", "--model", "starter")
    read, multiply = limits_mvox_s(store)
    default, others = ours(store, *run), race(store, peers)
    yield row(f"main job, {name}", default, others, read, "read rate")
    if name == "solid":
        changed = ours(store, *run, "--set", "min_voxels=150", "--overwrite", keep=True)
        yield row("changing a rule, solid", changed, {"first run": default}, read, "read rate")
        exact = ours(store, *run, "--exact", "--name", "exact", keep=True)
        yield row("main job, solid, --exact", exact, others, multiply, "multiply rate")


def labelling(store: Path) -> Iterator[dict]:
    read, _ = limits_mvox_s(store)
    timing = ours(store, "label")
    for name in ("patchworks", "dask-image"):
        other = peer(name, store, None, limit_s=20 * timing.seconds)
        yield row(f"label and measure, beside {name}", timing, {name: other}, read, "read rate")
