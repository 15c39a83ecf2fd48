"""Every operation through the command line, as a whole process, and through a warm Python."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import numpy as np
import tifffile
from harness import VOLPROC, time_process

import volproc
from volproc.simulate.brightfield import Protocol, write_study
from volproc.simulate.nerve import simulate_nerve
from volproc.simulate.timelapse import simulate_timelapse

NERVES = {
    "small": {"shape": (32, 512, 512), "seed": 8001},
    "large": {"shape": (64, 1024, 2048), "seed": 8002},
    "crowded": {"shape": (64, 1024, 2048), "seed": 8003, "blebs_per_mvox": 40},
}
SEQUENCES = {"small": (12, 256, 256), "large": (48, 1024, 1024)}
STUDIES = {"small": Protocol(sections=1, region_um=500), "large": Protocol(sections=6)}
TRAINING_STEPS = 200


def write_stack(path: Path, values: np.ndarray, axes: str) -> None:
    tifffile.imwrite(path, values, photometric="minisblack", metadata={"axes": axes})


def prepare(folder: Path) -> None:
    """Write the inputs, and train the MIMO models just enough to find things."""
    for size, settings in NERVES.items():
        image, labels = simulate_nerve(**settings).arrays()
        write_stack(folder / f"{size}.tif", image, "ZYX")
        write_stack(folder / f"{size}_truth.tif", labels.astype(np.uint16), "ZYX")
    for size, shape in SEQUENCES.items():
        sequence = simulate_timelapse((shape[0], 256, 256), seed=8004)
        repeats = (1, shape[1] // 256, shape[2] // 256)
        write_stack(folder / f"cells-{size}.tif", np.tile(sequence.frames, repeats), "TYX")
        write_stack(folder / f"cells-{size}_truth.tif", np.tile(sequence.labels, repeats), "TYX")
        write_study(folder / f"study-{size}", [8005], STUDIES[size])
    for recipe, data in (("timelapse", "cells-small.tif"), ("best-focus", "study-large")):
        settings = {"steps": TRAINING_STEPS}
        volproc.train(recipe, folder / data, folder / f"{recipe}.safetensors", settings=settings)


def cases(size: str) -> Iterator[tuple[str, str, list, dict, int]]:
    """Name, verb, arguments, options and voxels. Later ones read what earlier ones wrote."""
    store, truth, starter = "out/nerve.zarr", f"{size}_truth.tif", {"model": "starter"}
    voxels = math.prod(NERVES[size]["shape"])
    yield "ingest", "ingest", [f"{size}.tif", store], {"voxel_size_um": (2, 1, 1)}, voxels
    yield "run blebs", "run", ["blebs", store], starter, voxels
    yield "evaluate", "evaluate", [store, truth], {"measure": "objects"}, voxels
    for kind, file in (("csv", "t.csv"), ("tiff", "l.ome.tif"), ("rois", "r.zip")):
        yield f"export {kind}", "export", [store, f"out/{file}"], {"format": kind}, voxels
    yield "nerve-profile", "run", ["nerve-profile", store], {}, voxels
    yield "report", "report", [store], {"output": "out/report.html"}, voxels
    yield "verify", "verify", [store], {}, voxels
    yield "ingest a mask", "ingest", [truth, "out/mask.zarr"], {}, voxels
    yield "label", "label", ["out/mask.zarr"], {}, voxels
    yield "label, rules", "label", ["out/mask.zarr"], {"rules": "blebs", "name": "ruled"}, voxels
    if size == "small":
        yield "predict", "predict", [store], starter, voxels
        train = {"output": "out/model.safetensors", "settings": {"steps": TRAINING_STEPS}}
        yield f"train blebs, {TRAINING_STEPS} steps", "train", ["blebs", "small.tif"], train, 0
    if size in SEQUENCES:
        given = {"output": "out/cells.zarr", "model": "timelapse.safetensors"}
        yield (
            "timelapse",
            "run",
            ["timelapse", f"cells-{size}.tif"],
            given,
            math.prod(SEQUENCES[size]),
        )
        stacks = len(list(Path(f"study-{size}").rglob("*_truth.tif")))
        given = {"output": "out/study", "model": "best-focus.safetensors"}
        yield "best-focus", "run", ["best-focus", f"study-{size}"], given, stacks * 5 * 256**2


def flags(options: dict) -> Iterator[object]:
    for name, value in options.items():
        if name == "settings":
            yield from (f"--set={key}={entry}" for key, entry in value.items())
        else:
            yield "--" + name.removesuffix("_um").replace("_", "-")
            yield from value if isinstance(value, tuple) else [value]


def operations(folder: Path, size: str) -> Iterator[dict]:
    import torch  # noqa: F401  A warm Python has it loaded.

    seconds = {}
    with chdir(folder):
        for way in ("Python", "command"):
            shutil.rmtree("out", ignore_errors=True)
            Path("out").mkdir()
            for name, verb, arguments, options, voxels in cases(size):
                if way == "Python":
                    call, started = getattr(volproc, verb), time.perf_counter()
                    call(*arguments, **options)
                    seconds[name] = time.perf_counter() - started
                    continue
                timing = time_process(*VOLPROC, verb, *arguments, *flags(options))
                yield {
                    "work": f"{name}, {size}",
                    "s": timing.seconds,
                    "Mvox/s": voxels / 1e6 / timing.seconds or "",
                    "peak GB": timing.peak_gb,
                    "s in Python": seconds[name],
                }
