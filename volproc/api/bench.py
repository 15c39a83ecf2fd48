"""`bench`: what this machine or cluster does, by stage, and what limits it."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import volproc
from volproc.api import verb
from volproc.engine.compute import Compute
from volproc.engine.engine import Engine, start_engine
from volproc.grid import BlockGrid, Box
from volproc.io.image import Image
from volproc.io.omezarr import ZarrImage, open_zarr
from volproc.io.store import Store
from volproc.models.file import load_model
from volproc.ops.ingest import ingest_image
from volproc.ops.target import Reading, Target
from volproc.recipes import blebs
from volproc.recipes.parts.request import Order, Request
from volproc.simulate.nerve import simulate_nerve

_PIECE = (32, 1024, 1024)
_PIECES_A_WORKER = 4
_MAX_PIECES = 256
_EXACT_PLANES_A_WORKER = 16
BLEBNET_MULTIPLY_ADDS_A_VOXEL = 4400
_MATRIX_SIDE = 1024


class _Repeated(Image):
    """A stored piece of nerve, repeated along z: simulating is far slower than counting."""

    def __init__(self, piece: ZarrImage, planes: int) -> None:
        self._piece, self.name, self.grain = piece, piece.name, piece.grain
        self.info = replace(piece.info, shape=(1, planes, *_PIECE[1:]))

    def fingerprint(self) -> str:
        return self._piece.fingerprint()

    def read(self, box: Box, channel: int) -> np.ndarray:
        parts = ((whole & box).relative_to(whole) for whole in box.tiles((1, *_PIECE)))
        return np.concatenate([self._piece.read(part, channel) for part in parts], axis=1)


def multiply_adds_per_s(_: object = None) -> float:
    """One core's float32 matrix-multiply rate."""
    import torch

    from volproc.models.device import use_one_thread

    use_one_thread()
    matrix = torch.rand(_MATRIX_SIDE, _MATRIX_SIDE)
    return _MATRIX_SIDE**3 / min(_seconds(lambda: matrix @ matrix) for _ in range(8))


def read_voxels_per_s(engine: Engine, image: ZarrImage) -> float:
    """How fast the workers read and decode an image, doing nothing with it."""
    grid = BlockGrid(image.info.shape, (1, 16, 1024, 1024))
    seconds = _seconds(lambda: engine.gather(partial(_read, image), grid))
    return Box.of(grid.shape).size / seconds


def _read(image: Image, box: Box) -> None:
    image.read(box, 0)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@verb
def bench(folder: str | os.PathLike[str] = ".", **compute: Any) -> dict[str, Any]:
    """Count the blebs of a simulated nerve, sized to the workers, and time each stage.

    Temporary stores go in `folder`, which a cluster's workers must see. Gives "stages", each with
    its seconds and Mvox/s; the limits "read_mvox_s" and "multiply_adds_g_s"; and "limit" in words.
    """
    options = Compute(**compute)
    with (
        tempfile.TemporaryDirectory(prefix="volproc-bench-", dir=folder) as scratch,
        start_engine(options) as engine,
    ):

        def ingest(image: Image, name: str) -> ZarrImage:
            return ingest_image(engine, options, image, Store.for_output(Path(scratch, name), 3))

        def count(image: ZarrImage, exact: bool) -> dict[str, Any]:
            chosen = replace(options, exact=exact)
            order = Order("blebs", "blebs", blebs.Parameters(), chosen, load_model("starter"))
            return blebs.run(Request(order, Target.open(image, None, Reading()), engine)).record

        multiply_adds = sum(engine.gather(multiply_adds_per_s, range(engine.workers)))
        piece = ingest(simulate_nerve(shape=_PIECE, seed=1).image, "piece")
        pieces = min(_PIECES_A_WORKER * engine.workers, _MAX_PIECES)
        ingest_s = _seconds(lambda: ingest(_Repeated(piece, pieces * _PIECE[0]), "nerve"))
        nerve = open_zarr(Path(scratch, "nerve"))
        read_rate = read_voxels_per_s(engine, nerve)
        record = count(nerve, options.exact)
        thin = ingest(_Repeated(piece, min(_EXACT_PLANES_A_WORKER * engine.workers, 1024)), "thin")
        exact_rate = Box.of(thin.info.shape).size / count(thin, True)["stage_seconds"]["predict"]
    voxels = Box.of(nerve.info.shape).size
    seconds = {name: record["stage_seconds"][name] for name in ("survey", "predict")}
    seconds["label, measure and write"] = sum(record["stage_seconds"].values()) - sum(
        seconds.values()
    )
    seconds = {"ingest": ingest_s, **seconds, "predict --exact": voxels / exact_rate}
    stages = {name: {"seconds": s, "mvox_s": voxels / s / 1e6} for name, s in seconds.items()}
    reading_share = voxels / read_rate / seconds["predict"]
    return {
        "version": volproc.__version__,
        "workers": engine.workers,
        "device": record["summary"]["device"],
        "voxels": voxels,
        "stages": stages,
        "read_mvox_s": read_rate / 1e6,
        "multiply_adds_g_s": multiply_adds / 1e9,
        "exact_share_of_multiply_adds": exact_rate * BLEBNET_MULTIPLY_ADDS_A_VOXEL / multiply_adds,
        "limit": (
            f"Reading and decoding take {min(reading_share, 1):.0%} of prediction's time, so "
            + (
                "storage limits it: use a faster disk, or more cores to decode."
                if reading_share > 0.5
                else "the network limits it: use more cores, or a GPU."
            )
        ),
    }
