"""Times a report on 5 gigavoxels with a million objects.

python benchmarks/report_scale.py make STORE    about 5 GB, mostly noise
python benchmarks/report_scale.py time STORE
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask.array
import numpy as np

import volproc

SHAPE = (320, 4096, 4096)
TILE = (16, 1024, 1024)
OBJECTS_A_TILE = 3600


def make(store: str) -> None:
    """One tile of noise and bright boxes, shifted differently in each place."""
    rng = np.random.default_rng(0)
    tile = rng.poisson(20, TILE).astype(np.uint8)
    for cell in rng.choice(2 * 50 * 50, OBJECTS_A_TILE, replace=False):
        z, y, x = np.array(np.unravel_index(cell, (2, 50, 50))) * (8, 20, 20)
        depth, height, width = rng.integers((4, 5, 5), (8, 15, 15))
        if rng.random() < 0.7:
            depth = max(depth, 5)
        tile[z : z + depth, y : y + height, x : x + width] += np.uint8(rng.integers(100, 180))

    def shifted(block_id: tuple[int, ...] = (0, 0, 0)) -> np.ndarray:
        return np.roll(tile, np.random.default_rng(block_id).integers(1024, size=2), (1, 2))

    chunks = dask.array.core.normalize_chunks(TILE, SHAPE)
    volume = dask.array.map_blocks(shifted, chunks=chunks, meta=tile[:0, :0, :0])
    made = volproc.label(volume, store, threshold=90, rules="blebs", voxel_size_um=(2, 1, 1))
    print(made.summary)


def time_report(store: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        page, started = Path(folder, "report.html"), time.perf_counter()
        subprocess.run([sys.executable, "-m", "volproc", "report", store, "-o", page], check=True)
        print(f"{time.perf_counter() - started:.1f} s, {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["make", "time"])
    parser.add_argument("store")
    args = parser.parse_args()
    {"make": make, "time": time_report}[args.step](args.store)
