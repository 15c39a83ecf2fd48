"""Runs a time-lapse model over a sequence, block by block, and stores its mask."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from volproc.engine.compute import Compute
from volproc.engine.engine import stop_if_cancelled
from volproc.engine.job import Job
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid, Box, Shape, ceil_div, fit_block, round_up
from volproc.io.fingerprint import digest
from volproc.io.image import Channel
from volproc.io.location import Location
from volproc.io.named_arrays import encode_arrays, read_arrays
from volproc.io.zarr_array import NewArray, ZarrArray, dividing_chunk
from volproc.kernels.frames import quantiles_of, sample_step
from volproc.models.cell_finder import CellFinder
from volproc.models.device import task_device
from volproc.models.file import Model
from volproc.models.mimo_inference import TILE_PX
from volproc.ops.device import find_device

_BLOCK_VOXELS = 2**23
_MAX_BLOCK_FRAMES = 32


@dataclass(frozen=True)
class Windows:
    """How a model is slid over a volume."""

    model: Model
    axis: int
    """0 for windows along time, 1 for windows along z."""
    stride: int | None = None
    threshold: float | None = None

    def finder(self, device: str = "cpu") -> CellFinder:
        return CellFinder.load(self.model, self.stride, self.threshold, device)

    def fingerprint(self) -> str:
        return digest(self.model.sha256, self.axis, self.stride, self.threshold, TILE_PX)

    def along(self, frames: int, other: int, y: int, x: int) -> Shape:
        """Put the entry for the windows' axis and that for the other one in (t, z) order."""
        return (other, frames, y, x) if self.axis else (frames, other, y, x)

    def in_sequence(self, tzyx: Shape) -> Shape:
        return (tzyx[self.axis], *tzyx[2:])

    def in_volume(self, box: Box, sequence: int) -> Box:
        """Where an (n, y, x) box of one of the volume's sequences lies."""
        ends = ((box.start, sequence), (box.stop, sequence + 1))
        return Box(*(self.along(n, other, y, x) for (n, y, x), other in ends))

    def grid(self, shape: Shape, compute: Compute) -> BlockGrid:
        """Blocks of whole tiles in one sequence. By default few windows cross between them."""
        finder = self.finder()
        tile_px, network = finder.tile_px, finder.network
        if block := compute.block_for(shape):
            frames, *sides = self.in_sequence(block)
            height, width = (round_up(side, tile_px) for side in sides)
        else:
            # A block computes again the windows that it shares with the one before.
            least = round_up(max(4 * (network.window - network.stride), 1), network.stride)
            frames, height, width = fit_block(
                self.in_sequence(shape), (least, tile_px, tile_px), _BLOCK_VOXELS, (0,)
            )
            frames = max(min(frames, round_up(_MAX_BLOCK_FRAMES, network.stride)), least)
        return BlockGrid(shape, self.along(frames, 1, height, width))


@dataclass(frozen=True)
class _Histograms:
    """The quantiles of each whole frame, in a file for each run of frames."""

    channel: Channel
    blocks: BlockGrid
    folder: Location

    @property
    def grid(self) -> BlockGrid:
        return BlockGrid(self.blocks.shape, (*self.blocks.block[:2], *self.blocks.shape[2:]))

    def __call__(self, box: Box) -> Outcome:
        step = sample_step(box.shape)
        steps = (1, 1, step, step)
        samples = np.empty(tuple(map(ceil_div, box.shape, steps)), np.float32)
        for part in map(self.blocks.box, self.blocks.touching(box)):
            y, x = (ceil_div(start, step) for start in part.start[2:])
            first_y, first_x = (-start % step for start in part.start[2:])
            taken = self.channel.read(part)[..., first_y::step, first_x::step]
            samples[..., y : y + taken.shape[2], x : x + taken.shape[3]] = taken
        quantiles = [quantiles_of(frame) for frame in samples.reshape(-1, *samples.shape[2:])]
        file = self._file(self.grid.index(box))
        return Outcome({file.url: encode_arrays(frames={"quantiles": np.stack(quantiles)})})

    def read(self, box: Box, axis: int) -> dict[int, np.ndarray]:
        """The quantiles of the frames that `box` touches, by their number along `axis`."""
        found: dict[int, np.ndarray] = {}
        for index in self.grid.touching(box):
            quantiles = read_arrays(self._file(index))["frames"]["quantiles"]
            found.update(enumerate(quantiles, self.grid.box(index).start[axis]))
        return found

    def _file(self, index: int) -> Location:
        return self.folder / f"{index // 1000}/{index}"


@dataclass(frozen=True)
class _PredictBlock:
    histograms: _Histograms
    windows: Windows
    array: NewArray
    device: str

    def __call__(self, box: Box) -> Outcome:
        windows, finder = self.windows, self.windows.finder(task_device(self.device))
        sequence, shape = box.start[1 - windows.axis], windows.in_sequence(self.array.shape)
        reach = box.grow(windows.along(finder.network.window - 1, 0, 0, 0))
        quantiles = self.histograms.read(reach, windows.axis)
        block = Box(windows.in_sequence(box.start), windows.in_sequence(box.stop))
        mask = np.empty(block.shape, np.uint8)
        for tile in block.tiles((shape[0], finder.tile_px, finder.tile_px)):
            stop_if_cancelled()
            mask[(tile & block).slices_in(block)] = finder.mask(
                partial(self._read, sequence), quantiles, shape, tile & block
            )
        return Outcome(self.array.encode([(box, mask.reshape(box.shape))]))

    def _read(self, sequence: int, box: Box) -> np.ndarray:
        pixels = self.histograms.channel.read(self.windows.in_volume(box, sequence))
        return pixels.reshape(box.shape)


def predict_cells(
    job: Job, channel: Channel, fingerprint: str, windows: Windows
) -> tuple[ZarrArray, str]:
    """Store the mask that `kernels.cells` describes, and give it with its fingerprint."""
    predicted = digest(fingerprint, windows.fingerprint())
    # The mask is the same for any block, so one that was begun keeps its own.
    grid = job.grid_of("predict", predicted) or windows.grid(channel.shape, job.compute)
    histograms = _Histograms(channel, grid, job.folder("histograms"))
    job.run(Stage("histograms", histograms.grid, histograms, fingerprint))
    chunk = dividing_chunk(grid.block, (1, 1, 512, 512))
    array = NewArray(
        job.folder("predict"),
        "TZYX",
        3,
        grid.shape,
        np.dtype("u1"),
        grid.block,
        chunk,
        sparse=True,
    )
    device = find_device(job.engine, job.compute.device)
    task = _PredictBlock(histograms, windows, array, device)
    job.run(
        Stage("predict", grid, task, predicted, setup=array.metadata_file(), gpu=device != "cpu")
    )
    return array.stored, predicted
