"""The figures in docs/timelapse.md.

    python benchmarks/timelapse.py gowt1 Fluo-N2DH-GOWT1 WORK    scores, both ways
    python benchmarks/timelapse.py crowded WORK                  scores on simulated cells
    python benchmarks/timelapse.py speed Fluo-N2DH-GOWT1 WORK    after gowt1; needs MONAI

Models and stores are kept in WORK, and are not made twice.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch

import volproc
from volproc.engine.engine import keep_freed_memory
from volproc.grid import BlockGrid, Box
from volproc.io.sources import read_whole
from volproc.models.cell_finder import CellFinder
from volproc.models.device import use_one_thread
from volproc.models.file import load_model
from volproc.models.mimo import MimoUNet
from volproc.models.weights import build_network
from volproc.simulate.timelapse import simulate_timelapse

CORES = 2
GOWT1_STEPS, CROWDED_STEPS = 5000, 1000


def trained(data: Path, model: Path, **settings: Any) -> Path:
    if not model.exists() or Path(f"{model}.checkpoint").exists():
        volproc.train("timelapse", data, model, settings=settings, workers=1)
    return model


def score(source: Path, truth: Path, model: Path, border_px: int, **parameters: Any) -> float:
    name = "-".join([model.stem, *(f"{key}{value}" for key, value in parameters.items())])
    store = model.with_name(f"{source.stem}.ome.zarr")
    result = volproc.run("timelapse", source, store, model=model, parameters=parameters, name=name)
    scores = volproc.evaluate(result, truth, "ctc", name=name, settings={"border_px": border_px})
    print(f"{name} on {source.name}:", scores["text"].replace("\n", "; "), flush=True)
    return scores["op_csb"]


def gowt1(data: Path, work: Path) -> None:
    papers = {"stride": 1, "min_area_ratio": 1}
    for window, parameters in ((3, {}), (3, {"stride": 1}), (3, papers), (1, {})):
        both = []
        for seen, unseen in (("01", "02"), ("02", "01")):
            model = work / f"w{window}_{seen}.safetensors"
            trained(data / seen, model, window=window, steps=GOWT1_STEPS)
            both.append(score(data / unseen, data / f"{unseen}_GT", model, 50, **parameters))
        print(f"window {window} {parameters}: mean OP_CSB {np.mean(both):.4f}", flush=True)


def crowded(work: Path) -> None:
    for name, seed in (("seen", 10), ("unseen", 11)):
        if not (work / f"{name}_truth.tif").exists():
            sequence = simulate_timelapse(radius_px=6, coverage=0.6, seed=seed)
            for suffix, values in (("", sequence.frames), ("_truth", sequence.labels)):
                tifffile.imwrite(work / f"{name}{suffix}.tif", values, metadata={"axes": "TYX"})
    for name, settings, parameters in (
        ("default", {}, {}),
        ("default", {}, {"stride": 1}),
        ("one-frame", {"window": 1}, {}),
        ("no-cores", {"cores": False}, {"min_area_ratio": 1}),
    ):
        model = work / f"{name}.safetensors"
        trained(work / "seen.tif", model, steps=CROWDED_STEPS, **settings)
        score(work / "unseen.tif", work / "unseen_truth.tif", model, 0, **parameters)


def best_of(repeats: int, step: Callable[[], Any]) -> tuple[float, Any]:
    times_s = []
    for _ in range(repeats):
        began_s = time.perf_counter()
        value = step()
        times_s.append(time.perf_counter() - began_s)
    return min(times_s), value


def against_monai(sequence: Path, model_path: Path) -> None:
    """Both get the same prepared frames in memory, both cores, and a warm allocator."""
    from monai.inferers import sliding_window_inference

    model = load_model(model_path)
    plain, finder = build_network(model, MimoUNet), CellFinder.load(model)
    window = plain.planes_in
    frames = read_whole(sequence).pixels[0, :, 0]
    planes = np.stack([finder.preprocessing.apply_whole(f) for f in frames[: 30 * window]])

    def monai(batch: int) -> np.ndarray:
        torch.set_num_threads(CORES)
        return sliding_window_inference(
            torch.from_numpy(planes)[None, None],
            (window, *planes.shape[1:]),
            batch,
            lambda windows: plain(windows[:, 0]).sigmoid().unflatten(1, (-1, window)),
            overlap=0,
        )[0].numpy()

    def block(box: Box) -> np.ndarray:
        use_one_thread()
        return finder.network.predict_box(lambda part: planes[part.slices], planes.shape, box)

    def ours() -> list[np.ndarray]:
        with ThreadPoolExecutor(CORES) as pool:
            return list(pool.map(block, BlockGrid(planes.shape, (3 * window, *planes.shape[1:]))))

    keep_freed_memory()
    with torch.inference_mode():
        theirs = {batch: best_of(3, lambda batch=batch: monai(batch)) for batch in (1, 2)}
    ours_s, blocks = best_of(3, ours)
    for batch, (monai_s, expected) in theirs.items():
        difference = np.abs(np.concatenate(blocks, axis=1) - expected).max()
        print(
            f"{planes.shape}: MONAI, batch {batch}, {monai_s:.2f} s; volproc {ours_s:.2f} s; "
            f"{monai_s / ours_s:.2f}×; largest difference {difference:.1e}"
        )


def against_the_paper(sequence: Path, model_path: Path) -> None:
    """The paper's network is timed on one window, with random weights, and nothing else of it."""

    def whole_run() -> int:
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "cells.ome.zarr")
            result = volproc.run("timelapse", sequence, store, model=model_path, workers=CORES)
            return len(result.labels)

    ours_s, frames = best_of(2, whole_run)
    torch.set_num_threads(CORES)
    network, window = MimoUNet(10, 10).eval(), torch.randn(1, 10, 1024, 1024)
    with torch.inference_mode():
        window_s, _ = best_of(2, lambda: network(window).sigmoid())
    paper_s = window_s * (frames - 9)
    print(
        f"paper {window_s:.2f} s a window, so {paper_s:.0f} s; volproc from TIFFs to labels and "
        f"table {ours_s:.2f} s; {paper_s / ours_s:.0f}×"
    )


def speed(data: Path, work: Path) -> None:
    against_monai(data / "02", work / "w3_01.safetensors")
    against_the_paper(data / "02", work / "w3_01.safetensors")


if __name__ == "__main__":
    parts: dict[str, Callable[..., None]] = {"gowt1": gowt1, "crowded": crowded, "speed": speed}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folders", nargs="+", type=Path)
    args = parser.parse_args()
    args.folders[-1].mkdir(parents=True, exist_ok=True)
    parts[args.part](*args.folders)
