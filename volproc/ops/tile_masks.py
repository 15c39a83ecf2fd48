"""What the CPU's and the GPU's ways to BlebNet's mask share."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from volproc.grid import Box, Shape
from volproc.ops.foreground import packed_box


def needed_tiles(
    box: Box, tile: Shape, shape: Shape, needed: Callable[[Box], bool] | None
) -> list[Box]:
    """The tiles of a block to compute, in a volume of `shape`. The opening looks 2 px further."""
    return [t for t in box.tiles(tile) if not needed or needed(t.grow((0, 0, 2, 2)).clip(shape))]


def join_tiles(box: Box, tiles: Sequence[Box], masks: Iterable[np.ndarray]) -> np.ndarray:
    """The packed mask of `box` from those of its tiles. It is empty elsewhere."""
    bits = np.zeros(packed_box(box).shape, np.uint8)
    for tile, mask in zip(tiles, masks, strict=True):
        kept = packed_box(tile & box)
        bits[kept.slices_in(packed_box(box))] = mask[: kept.shape[2], : kept.shape[3]]
    return bits
