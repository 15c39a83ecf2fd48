"""What the CPU's and the GPU's ways to BlebNet's mask share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from volproc.grid import Box, Shape, ceil_div, round_up
from volproc.io.image import Channel
from volproc.kernels.intensity import Intensity
from volproc.models.file import Model
from volproc.ops.foreground import packed_box

_MAX_TILE_PX = 512


def tile_shape(shape: Shape, model: Model) -> Shape:
    """Equal tiles that overhang the plane little. The volume alone decides them."""
    step_px = max(32, 2 ** len(model.card.architecture.get("widths", ())))
    sides = (round_up(ceil_div(n, ceil_div(n, _MAX_TILE_PX)), step_px) for n in shape[2:])
    return (1, 1, *sides)


@dataclass(frozen=True)
class Detection:
    """All that decides which pixels are blebs, when no shortcut is taken."""

    channel: Channel
    model: Model
    threshold: float
    intensity: Intensity

    @property
    def tile(self) -> Shape:
        return tile_shape(self.channel.shape, self.model)

    def tiles(self, box: Box, needed: Callable[[Box], bool] | None) -> list[Box]:
        """The tiles of a block to compute. The opening looks 2 px further."""
        shape = self.channel.shape
        tiles = box.tiles(self.tile)
        return [tile for tile in tiles if not needed or needed(tile.grow((0, 0, 2, 2)).clip(shape))]


def join_tiles(box: Box, tiles: Sequence[Box], masks: Iterable[np.ndarray]) -> np.ndarray:
    """The packed mask of `box` from those of its tiles. It is empty elsewhere."""
    bits = np.zeros(packed_box(box).shape, np.uint8)
    for tile, mask in zip(tiles, masks, strict=True):
        kept = packed_box(tile & box)
        bits[kept.slices_in(packed_box(box))] = mask[: kept.shape[2], : kept.shape[3]]
    return bits
