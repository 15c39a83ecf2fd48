"""A small image made of real pieces from all over a large one, to try a run on."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import numpy as np

from volproc.grid import BlockGrid, Box, Shape, round_up
from volproc.io.image import Image
from volproc.io.regions import Regions
from volproc.ops.intensity import spread_out

_PIECE_SIDE_PX = (512, 2048)
_PIECE_PLANES = (4, 16)
_PIECE_VOXELS = 2**24
_MAX_BYTES = 2**28
_MAX_PIECES = 64
_CANDIDATES = 1024


class Miniature(Image):
    """Pieces of one shape, laid end to end in memory."""

    def __init__(self, source: Image, pieces: list[list[np.ndarray]], axis: int) -> None:
        self._channels = [np.concatenate(parts, axis) for parts in zip(*pieces, strict=True)]
        self.name, self.grain = source.name, (1, 1, 1, 1)
        self.info = replace(source.info, shape=self._channels[0].shape)

    def read(self, box: Box, channel: int) -> np.ndarray:
        return self._channels[channel][box.slices]

    def fingerprint(self) -> str:
        return "miniature"

    def corner(self, side_px: int) -> Miniature:
        return Miniature(self, [[values[..., :side_px, :side_px] for values in self._channels]], 0)


def piece_shape(image: Image, max_voxels: int = _PIECE_VOXELS) -> Shape:
    """Whole grains within a plane, where they are not huge, so that little is read in vain."""
    times, depth, *plane = image.info.shape
    least, most = _PIECE_SIDE_PX
    sides = [min(round_up(least, g), most, n) for g, n in zip(image.grain[2:], plane, strict=True)]
    planes = int(np.clip(max_voxels // math.prod(sides), *_PIECE_PLANES))
    if depth == 1:
        return (min(times, planes), 1, *sides)
    return (min(times, _PIECE_PLANES[0]), min(depth, planes), *sides)


class Sampler:
    """Reads more and more pieces. Any number of them is spread evenly through the image."""

    def __init__(self, image: Image, piece: Shape, regions: Regions | None = None) -> None:
        self._image, info = image, image.info
        grid = BlockGrid(info.shape, piece)
        self._axis = 1 if info.shape[1] > 1 else 0 if info.shape[0] > 1 else 2
        boxes = spread_out(grid, _CANDIDATES)
        inside = [box for box in boxes if regions is None or regions.touches(box)] or boxes[:1]
        self.share = len(inside) / len(boxes)
        """Of the image, that lies in the regions."""
        piece_bytes = math.prod(piece) * info.dtype.itemsize * info.channels
        # A piece at the edge moves inwards, to be whole.
        last = np.subtract(info.shape, piece)
        starts = (np.minimum(box.start, last).tolist() for box in inside)
        self.boxes = [Box.at(start, piece) for start in starts]
        del self.boxes[int(np.clip(_MAX_BYTES // piece_bytes, 1, _MAX_PIECES)) :]
        self._pieces: list[list[np.ndarray]] = []
        self._read_s, self._decoded_voxels = 0.0, 0

    def miniature(self, count: int) -> Miniature:
        image = self._image
        for box in self.boxes[len(self._pieces) : count]:
            started = time.perf_counter()
            self._pieces.append(image.read_channels(box))
            self._read_s += time.perf_counter() - started
            decoded = box.coarsen(image.grain).scale(image.grain).clip(image.info.shape)
            self._decoded_voxels += decoded.size
        return Miniature(image, self._pieces[:count], self._axis)

    @property
    def whole_read_s(self) -> float:
        """How long one worker would take to read the whole image, at the pace seen so far."""
        return self._read_s / self._decoded_voxels * math.prod(self._image.info.shape)
