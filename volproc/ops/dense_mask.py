"""The GPU's way to BlebNet's mask: every tile in full, in half precision if that proves safe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from volproc.engine.stage import Outcome
from volproc.grid import Box
from volproc.io.zarr_array import NewArray
from volproc.ops.detection import Detection, join_tiles
from volproc.ops.foreground import packed_box

if TYPE_CHECKING:
    from volproc.models.dense_finder import Precision

_CHECKED_BOXES = 16
_LEAST_CHECKED_VOXELS = 1000
_TOLERATED_SHARE = 0.002
"""Of foreground voxels, which half precision may move."""


@dataclass(frozen=True)
class DenseMask:
    """Computes the packed mask of boxes of whole tiles."""

    detection: Detection
    device: str
    """As it was asked for. Each worker finds its own."""

    def bits(self, box: Box, tiles: Sequence[Box], precision: Precision) -> np.ndarray:
        """The mask of `box`, which is empty outside `tiles`."""
        from volproc.models.dense_finder import dense_finder
        from volproc.models.device import task_device

        detection, device = self.detection, task_device(self.device)
        finder = dense_finder(detection.model, device, precision)
        whole = box.coarsen(detection.tile).scale(detection.tile)
        grown = whole.grow((0, 0, finder.halo_px, finder.halo_px))
        pixels = grown.read_mirrored(detection.channel.read, detection.channel.shape)
        offsets = (np.subtract(tile.start, whole.start).tolist() for tile in tiles)
        corners = [(t * whole.shape[1] + z, y, x) for t, z, y, x in offsets]
        planes = pixels.reshape(-1, *pixels.shape[2:])
        settings = detection.tile[2:], detection.intensity, detection.threshold
        masks, finite = finder.find(planes, corners, *settings)
        if not finite.all() and precision != "float32":  # something too bright for 16 bits
            again = [corner for corner, fits in zip(corners, finite, strict=True) if not fits]
            exact = dense_finder(detection.model, device, "float32")
            masks[~finite] = exact.find(planes, again, *settings)[0]
        return join_tiles(box, tiles, masks)


@dataclass(frozen=True)
class DenseMaskBlock:
    mask: DenseMask
    precision: Precision
    bits: NewArray
    needed: Callable[[Box], bool] | None = None

    def __call__(self, box: Box) -> Outcome:
        tiles = self.mask.detection.tiles(box, self.needed)
        if not tiles:
            return Outcome()
        bits = self.mask.bits(box, tiles, self.precision)
        computed = sum((tile & box).size for tile in tiles)
        return Outcome(self.bits.encode([(packed_box(box), bits)]), computed)


def _compare_precisions(mask: DenseMask, sample: Box) -> tuple[int, int]:
    """How many voxels are foreground in the tiles under `sample`, and how many would move."""
    tile = mask.detection.tile
    box = sample.coarsen(tile).scale(tile).clip(mask.detection.channel.shape)
    tiles = list(box.tiles(tile))
    exact, half = mask.bits(box, tiles, "float32"), mask.bits(box, tiles, "float16")
    return int(np.bitwise_count(exact).sum()), int(np.bitwise_count(exact ^ half).sum())


def choose_precision(gather: Callable, mask: DenseMask, boxes: Sequence[Box]) -> dict[str, Any]:
    """Half precision, if it moves next to nothing in `boxes`, of which the first hold most tissue.

    With no boxes, or too few blebs in them to tell, float32. The answer goes in the result.
    """
    counts = gather(partial(_compare_precisions, mask), boxes[:_CHECKED_BOXES], gpu=True)
    checked, moved = (sum(count[column] for count in counts) for column in (0, 1))
    safe = checked >= _LEAST_CHECKED_VOXELS and moved <= _TOLERATED_SHARE * checked
    precision = "float16" if safe else "float32"
    return {"precision": precision, "checked_voxels": checked, "moved_voxels": moved}
