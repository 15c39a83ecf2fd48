"""Measures best-focus on simulated animals.

python benchmarks/stereology.py cross-validate SCRATCH   writes SCRATCH/model.safetensors
python benchmarks/stereology.py projection SCRATCH       counts on projections instead
python benchmarks/stereology.py bias SCRATCH             estimates against true totals
python benchmarks/stereology.py speed SCRATCH            needs the stacks that `bias` wrote
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from volproc.engine.engine import keep_freed_memory
from volproc.io.location import usable_cores
from volproc.io.neuron_truth import read_neurons
from volproc.kernels.matching import ObjectScore
from volproc.kernels.neuron_scores import score_neurons, score_table
from volproc.kernels.neurons import Limits, find_neurons, paint_labels
from volproc.kernels.stereology import Frame
from volproc.models.file import load_model
from volproc.models.mimo import MimoUNet
from volproc.models.neuron_finder import NeuronFinder
from volproc.models.weights import build_network
from volproc.simulate.brightfield import Protocol, write_study
from volproc.training.best_focus_data import load_stacks

TRAINING_SEEDS = range(41, 45)
FIRST_TEST_SEED = 1000
FRAME_PX = 192


def volproc(*arguments: object) -> dict:
    command = [sys.executable, "-m", "volproc", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def cross_validate(scratch: Path, args: argparse.Namespace) -> None:
    write_study(scratch / "train", TRAINING_SEEDS)
    options = ["--cross-validate", "--minutes", args.minutes * (len(TRAINING_SEEDS) + 1)]
    options += ["--workers", args.workers or usable_cores()]
    result = volproc("train", "best-focus", scratch / "train", "-o", args.model, *options)
    print(json.dumps(result["cross_validation"], indent=1))


def projection(scratch: Path, args: argparse.Namespace) -> None:
    """Count the blobs of a projection that is outlined perfectly."""
    stacks, _ = load_stacks([scratch / "train"], 5)
    flattened: dict[str, ObjectScore] = {}
    for stack in stacks:
        flat = paint_labels(stack.neurons, stack.shape).any(axis=0)
        found = find_neurons([flat.astype(np.float32)], Limits(0.5, 1, 1, min_circle_fill=0))
        score = score_neurons(found, stack.neurons)
        flattened[stack.animal] = flattened.get(stack.animal, ObjectScore()) + score
    print("The true outlines, flattened:", score_table(flattened)[1], sep="\n")


def bias(scratch: Path, args: argparse.Namespace) -> None:
    tree, totals_file = scratch / "animals", scratch / "totals.json"
    if not totals_file.exists():
        seeds = range(FIRST_TEST_SEED, FIRST_TEST_SEED + args.animals)
        totals_file.write_text(json.dumps(write_study(tree, seeds, Protocol(planes=args.planes))))
    totals = json.loads(totals_file.read_text())
    options = ["--set", f"sheet_file={tree / 'design.csv'}", "--set", f"frame_px={FRAME_PX}"]
    study = volproc(
        "run", "best-focus", tree, "-o", scratch / "study", "--model", args.model, *options
    )
    frame, rows = Frame.centred(256, 256, FRAME_PX), []
    for animal in study["animals"]:
        truths = (tree / animal["animal"]).rglob("*_truth.tif")
        cells = [cell for path in truths for cell in read_neurons(path, (args.planes, 256, 256))]
        inner = (cell for cell in cells if 0 < cell.plane < args.planes - 1)
        true_count = sum(frame.counts(cell.outline) for cell in inner)
        ratio, detected = (
            animal["estimate"] / totals[animal["animal"]],
            animal["counted"] / true_count,
        )
        rows.append((ratio - 1, detected - 1, ratio / detected - 1, animal["ce"]))
    print(f"{len(rows)} animals, {study['stacks']} stacks, {study['counted']} neurons counted")
    names = ("estimate against total", "of which detection", "of which sampling", "Gundersen's CE")
    for name, values in zip(names, 100 * np.array(rows).T, strict=True):
        spread = values.std(ddof=1)
        print(f"{name}: {values.mean():+.2f}% ± {spread / len(rows) ** 0.5:.2f}%, SD {spread:.1f}%")


def speed(scratch: Path, args: argparse.Namespace) -> None:
    """The whole command, against the network alone on one stack in memory, on every core."""
    model, cores = load_model(args.model), usable_cores()
    finder = NeuronFinder(model)
    plain = build_network(model, MimoUNet).to(memory_format=torch.channels_last)
    side = 256 // finder.preprocessing.binning
    planes = np.random.default_rng(0).standard_normal((5, side, side), np.float32)
    window = torch.tensor(planes[None]).contiguous(memory_format=torch.channels_last)

    def rate(forward, calls: int) -> float:
        def work(count: int) -> None:
            torch.set_num_threads(1)
            with torch.inference_mode():
                for _ in range(count):
                    forward()

        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(work, [2] * cores))
            began = time.perf_counter()
            list(pool.map(work, [calls] * cores))
        return calls * cores / (time.perf_counter() - began)

    calls = max(args.stacks) // (8 * cores)
    keep_freed_memory()  # as in a run
    forms = (lambda: finder.network.predict(planes), lambda: plain.activate(plain(window)))
    own, module = np.median([[rate(form, calls) for form in forms] for _ in range(3)], axis=0)
    print(f"network alone: {own:.1f} stacks/s; as a plain torch module: {module:.1f}")
    files = sorted(p for p in (scratch / "animals").rglob("*.tif") if "truth" not in p.name)
    for count in args.stacks:
        tree, study = scratch / "timed", scratch / "timed-study"
        for folder in (tree, study):
            shutil.rmtree(folder, ignore_errors=True)
        for path in files[:count]:
            link = tree / path.relative_to(scratch / "animals")
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(path, link)
        for what in ("", ", again"):
            began = time.perf_counter()
            done = volproc("run", "best-focus", tree, "-o", study, "--model", args.model)
            took = time.perf_counter() - began
            written = sum(path.is_file() for path in study.rglob("*"))
            share = done["computed"] / took / max(own, module)
            print(
                f"{done['stacks']} stacks{what}: {took:.1f} s, {share:.0%} of it, {written} files"
            )


if __name__ == "__main__":
    parts = {
        "cross-validate": cross_validate,
        "projection": projection,
        "bias": bias,
        "speed": speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--minutes", type=float, default=10, help="for each fold")
    parser.add_argument("--workers", type=int, help="threads for training")
    parser.add_argument("--animals", type=int, default=57)
    parser.add_argument("--planes", type=int, default=5, help="for bias; use a new SCRATCH")
    parser.add_argument("--stacks", type=int, nargs="+", default=[500, 1000, 2000])
    args = parser.parse_args()
    args.model = args.model or args.scratch / "model.safetensors"
    parts[args.part](args.scratch, args)
