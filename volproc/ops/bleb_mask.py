"""Runs BlebNet over a volume, and stores its mask as bits."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from volproc.engine.compute import Compute
from volproc.engine.engine import EmbeddedEngine, stop_if_cancelled
from volproc.engine.job import Job
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid, Box, round_up
from volproc.io.fingerprint import digest
from volproc.io.image import Channel, Image
from volproc.io.zarr_array import NewArray, dividing_chunk
from volproc.kernels.intensity import Intensity
from volproc.kernels.screening import Audit, Screen, choose_screen
from volproc.models.file import Model
from volproc.ops.borrow import borrowing, find_twin
from volproc.ops.dense_mask import DenseMask, DenseMaskBlock, choose_precision
from volproc.ops.detection import Detection, join_tiles, tile_shape
from volproc.ops.device import find_device
from volproc.ops.foreground import PackedMask, packed_box, packed_shape
from volproc.ops.intensity import read_sample, survey_tissue
from volproc.ops.pyramid import default_block

if TYPE_CHECKING:  # torch is imported by the tasks, while the first voxels are being read
    from volproc.models.bleb_finder import BlebFinder

_BLOCK_VOXELS = 2**25
_SCREEN_FROM_VOXELS = 2**21
"""A smaller volume is computed in full sooner than a screen could be checked."""
_AUDITED_BOXES = (12, 4)
"""How many of the sampled boxes are audited: those with the most tissue, and of the rest."""


def mask_grid(image: Image, model: Model, compute: Compute) -> BlockGrid:
    """Blocks of whole tiles, as deep as the image's chunks so that each is decoded about once."""
    shape = image.info.shape
    tile = tile_shape(shape, model)
    if block := compute.block_for(shape):
        return BlockGrid(shape, tuple(map(round_up, block, tile)))
    depth = min(round_up(8, image.grain[1]), shape[1], 128)
    # The halo costs a ring of neighbouring chunks, so deep blocks must still be wide.
    max_voxels = max(_BLOCK_VOXELS, min(depth * 1024**2, 2 * _BLOCK_VOXELS))
    max_voxels = min(max_voxels, max(int(np.prod(shape)) // 4, 1))
    return BlockGrid(shape, default_block(shape, (1, depth, *tile[2:]), max_voxels))


def _finder(detection: Detection) -> BlebFinder:
    from volproc.models.device import use_one_thread

    use_one_thread()
    return _build_finder(detection.model, detection.intensity, detection.threshold)


@lru_cache(maxsize=2)
def _build_finder(model: Model, intensity: Intensity, threshold: float) -> BlebFinder:
    from volproc.models.bleb_finder import BlebFinder

    return BlebFinder(model, intensity, threshold)


@dataclass(frozen=True)
class MaskBlock:
    detection: Detection
    screen: Screen
    bits: NewArray
    needed: Callable[[Box], bool] | None = None

    def __call__(self, box: Box) -> Outcome:
        from volproc.models.bleb_finder import Tile

        channel, finder = self.detection.channel, _finder(self.detection)
        halo = (0, 0, finder.halo_px, finder.halo_px)
        boxes = self.detection.tiles(box, self.needed)
        if not boxes:
            return Outcome()
        read = box.grow(halo).clip(channel.shape)
        pixels = channel.read(read)
        tiles: list[Tile] = []

        def cut() -> Iterator[Tile]:
            for tile_box in boxes:
                stop_if_cancelled()
                padded = tile_box.grow(halo).cut_mirrored(pixels, read)
                tiles.append(Tile(padded[0, 0], finder.halo_px))
                yield tiles[-1]

        finder.find(cut(), self.screen)
        computed = 0.0
        bits = join_tiles(box, boxes, (tile.bits for tile in tiles))
        for tile_box, tile in zip(boxes, tiles, strict=True):
            computed += np.count_nonzero(tile.computed) / tile.computed.size * (tile_box & box).size
        return Outcome(self.bits.encode([(packed_box(box), bits)]), round(computed) or None)


def _audit_box(detection: Detection, cutoff: float, box: Box) -> Audit | None:
    from volproc.models.bleb_audit import audit_tiles
    from volproc.models.bleb_finder import SMALLEST_TILE_PX

    finder = _finder(detection)
    if not finder.can_screen:
        return None
    planes = read_sample(detection.channel, box)
    least_px = SMALLEST_TILE_PX + 2 * finder.halo_px
    widths = [(0, max(round_up(side, 8), least_px) - side) for side in planes.shape[1:]]
    return audit_tiles(finder, np.pad(planes, [(0, 0), *widths], "reflect"), cutoff)


def _choose_screen(gather: Callable, detection: Detection, boxes: list[Box]) -> dict[str, Any]:
    """Audit again after each lowering: an audit sees only the misses nearest its cut-off."""
    cutoff = 0.0
    while all(audits := gather(partial(_audit_box, detection, cutoff), boxes)):
        screen = choose_screen(audits, cutoff)
        if screen.scout_cutoff is None or screen.scout_cutoff == cutoff:
            return asdict(screen)
        cutoff = screen.scout_cutoff
    return {}


def _settle(job: Job, channel: Channel, model: Model, threshold: float) -> dict[str, Any]:
    """Measure the volume, and take the shortcuts that prove safe on it.

    They are the fields of a `Screen` or, on a GPU, the precision and its check.
    """
    engine, compute = job.engine, job.compute
    if isinstance(engine, EmbeddedEngine):  # torch takes long enough to import to read the sample
        threading.Thread(target=import_module, args=["volproc.models.bleb_audit"]).start()
    survey = survey_tissue(channel, engine.gather)
    device = find_device(engine, compute.device)
    detection = Detection(channel, model, threshold, survey.intensity)
    shortcuts = {}
    if device != "cpu":
        boxes = [] if compute.exact else survey.boxes
        shortcuts = choose_precision(engine.gather, DenseMask(detection, compute.device), boxes)
    elif not compute.exact and np.prod(channel.shape) >= _SCREEN_FROM_VOXELS:
        most, others = _AUDITED_BOXES
        rest = survey.boxes[most:]
        boxes = survey.boxes[:most] + rest[:: max(len(rest) // others, 1)][:others]
        shortcuts = _choose_screen(engine.gather, detection, boxes)
    return {"intensity": survey.intensity, "device": device, "shortcuts": shortcuts}


def mask_array(job: Job, grid: BlockGrid) -> NewArray:
    shard = packed_shape(grid.block)
    chunk = dividing_chunk(shard, (1, 16, 512, 64))
    shape, dtype = packed_shape(grid.shape), np.dtype(np.uint8)
    return NewArray(job.folder("predict"), "TZYX", 3, shape, dtype, shard, chunk, sparse=True)


def predict_blebs(
    job: Job,
    channel: Channel,
    fingerprint: str,
    model: Model,
    threshold: float,
    needed: Callable[[Box], bool] | None = None,
) -> tuple[PackedMask, str, dict[str, Any]]:
    """Give the mask, its fingerprint, and what was measured and skipped.

    Only the tiles that are `needed` are computed. `fingerprint` covers that and the channel.
    """
    compute = job.compute
    fingerprint = digest(fingerprint, model.sha256, threshold, compute.exact)

    def settle() -> Outcome:
        twin = find_twin(job, "survey", fingerprint)
        return Outcome(value=twin.values[0] if twin else _settle(job, channel, model, threshold))

    settled = job.run_here("survey", fingerprint, settle)
    detection = Detection(channel, model, threshold, Intensity(**settled["intensity"]))
    fingerprint = digest(fingerprint, settled)
    # The mask is the same for any block, so one that was begun keeps its own.
    grid = job.grid_of("predict", fingerprint) or mask_grid(channel.image, model, compute)
    bits = mask_array(job, grid)
    task: Callable[[Box], Outcome]
    if precision := settled["shortcuts"].get("precision"):  # kept, wherever the run is resumed
        task = DenseMaskBlock(DenseMask(detection, compute.device), precision, bits, needed)
    else:
        task = MaskBlock(detection, Screen(**settled["shortcuts"]), bits, needed)
    gpu = bool(precision) and compute.device != "cpu"
    stage = Stage("predict", grid, task, fingerprint, setup=bits.metadata_file(), gpu=gpu)
    records = job.run(borrowing(job, stage))
    screened = 1 - sum(records.values.values()) / int(np.prod(channel.shape))
    about = {**settled, "screened_share": round(screened, 4)}
    return PackedMask(bits.stored, channel.shape), fingerprint, about
