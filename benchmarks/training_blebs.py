"""Trains on 20 outlined planes of one simulated nerve, and scores the model on another.

python benchmarks/training_blebs.py SCRATCH [--width 2] [--minutes 3]
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import tifffile
from scipy import ndimage
from starter_scores import count, score, show, volproc

from volproc.io.roi_writer import write_outlines
from volproc.simulate.nerve import simulate_nerve

NERVE = {"shape": (64, 512, 1024), "blebs_per_mvox": 25, "lumps_per_mvox": 0.6}
PLANES = 20


def widen(labels: np.ndarray, factor: float) -> np.ndarray:
    """Enlarge each outline about its centre."""
    wide = np.zeros_like(labels)
    for label in np.unique(labels)[1:]:
        mask = labels == label
        matrix = cv2.getRotationMatrix2D(ndimage.center_of_mass(mask)[::-1], 0, factor)
        wide[cv2.warpAffine(mask.astype(np.float32), matrix, mask.shape[::-1]) > 0.5] = label
    return np.where(labels, labels, wide)


def prepare(folder: Path, width: float, seed: int) -> None:
    image, labels = simulate_nerve(**NERVE, seed=seed).arrays()
    folder.mkdir(parents=True)
    tifffile.imwrite(folder / "nerve.tif", image, metadata={"axes": "ZYX"})
    planes = np.linspace(3, len(image) - 4, PLANES).astype(int).tolist()
    write_outlines(folder / "nerve.zip", ((z, widen(labels[z], width)) for z in planes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--width", type=float, default=1, help="of the outlines, over the blebs'")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seed", type=int, default=600)
    parser.add_argument("--only", choices=["prepare", "train", "score"])
    args = parser.parse_args()
    folder = args.scratch / f"seed{args.seed}-width{args.width:g}"
    model = folder / "model.safetensors"
    if args.only in (None, "prepare"):
        prepare(folder / "data", args.width, args.seed)
    if args.only in (None, "train"):
        began_s = time.perf_counter()
        reply = volproc("train", "blebs", folder / "data", "-o", model, "--minutes", args.minutes)
        print(f"trained in {time.perf_counter() - began_s:.0f} s: {reply}")
    if args.only in (None, "score"):
        other = simulate_nerve(**NERVE, seed=args.seed + 1)
        image, truth = other.arrays()
        count(folder, image, model)
        show(f"outlines {args.width:g}× as wide", score(folder, truth))
        table = folder / "result.ome.zarr" / "tables" / "blebs" / "table.parquet"
        sizes = pd.read_parquet(table)["voxels"].median(), np.median(other.blebs["voxels"])
        print(f"median size {sizes[0]:.0f} voxels, against a true {sizes[1]:.0f}")


if __name__ == "__main__":
    main()
