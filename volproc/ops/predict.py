"""Stores a network's outputs as an OME-Zarr image, with a pyramid."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volproc.engine.engine import stop_if_cancelled
from volproc.engine.job import Job
from volproc.engine.progress import say
from volproc.engine.stage import Outcome
from volproc.errors import VolprocError
from volproc.grid import Box, round_up
from volproc.io.fingerprint import digest
from volproc.io.image import Image
from volproc.io.omezarr import is_zarr, zarr_series
from volproc.io.pyramid import plan_pyramid
from volproc.io.store import PREDICTIONS, Store
from volproc.io.zarr_array import Files, NewArray, dividing_chunk
from volproc.io.zarr_group import find_node
from volproc.kernels.intensity import Intensity
from volproc.kernels.tiling import Tiling
from volproc.ops.pyramid import array_stage, default_block, default_chunk, write_levels

_BLOCK_VALUES = 2**24
_MIN_BLOCKS = 32  # not the number of workers, which may change before a run is resumed


@dataclass(frozen=True)
class TiledNetwork:
    function: Callable[[np.ndarray, str], np.ndarray]
    """Maps a (channels, ...) tile to (outputs, ...), on a device."""
    dimensions: int
    tiling: Tiling
    kept: list[int]
    """The outputs that are wanted."""
    weights: str
    """The function's fingerprint."""

    def fingerprint(self) -> str:
        return digest(self.weights, self.tiling, self.kept)


class Predicted(Image):
    """What a network makes of an image, computed as it is read.

    `inputs` are the channels to give it, each with what to standardise it by.
    """

    def __init__(
        self,
        image: Image,
        inputs: Sequence[tuple[int, Intensity]],
        network: TiledNetwork,
        device: str,
    ) -> None:
        self._image, self._inputs, self._network, self._device = image, inputs, network, device
        outputs = len(network.kept)
        axes = "".join(a for a in "TCZYX" if (outputs > 1 if a == "C" else a in image.info.axes))
        self.info = replace(
            image.info,
            dtype=np.dtype("f4"),
            axes=axes,
            channels=outputs,
            channel_names=(),
            rgb=False,
        )
        self.name = image.name
        self.grain = tuple(axis.step for axis in network.tiling.axes)

    def fingerprint(self) -> str:
        return digest(self._image.fingerprint(), self._inputs, self._network.fingerprint())

    def read(self, box: Box, channel: int) -> np.ndarray:
        return self.read_channels(box)[channel]

    def read_channels(self, box: Box) -> list[np.ndarray]:
        tiling = self._network.tiling
        needed = tiling.needed(box)
        values = np.stack([self._image.read(needed, channel) for channel, _ in self._inputs])
        return list(tiling.run(self._tile, values, box, self.info.channels))

    def _tile(self, tile: np.ndarray) -> np.ndarray:
        stop_if_cancelled()
        network = self._network
        pairs = zip(self._inputs, tile.reshape(-1, *tile.shape[-network.dimensions :]), strict=True)
        given = np.stack([intensity.standardise(values) for (_, intensity), values in pairs])
        answer = network.function(given, self._device)[network.kept]
        return answer.reshape(-1, *[1] * (4 - network.dimensions), *answer.shape[1:])


@dataclass(frozen=True)
class _Write:
    predicted: Image
    array: NewArray

    def __call__(self, box: Box) -> Outcome:
        files: Files = {}
        for channel, values in enumerate(self.predicted.read_channels(box)):
            if self.array.dtype == np.uint8:
                values = np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8)
            files |= self.array.encode([(box, values)], channel)
        return Outcome(files)


def write_prediction(
    job: Job, predicted: Image, depth: int, dtype: np.dtype, fingerprint: str, *, gpu: bool
) -> None:
    """Write a prediction in blocks of whole tiles. Viewers see it once it is complete.

    `depth` is how many planes of its source are stored together.
    """
    info, tile = predicted.info, predicted.grain
    shape = info.shape
    if asked := job.compute.block_for(shape):
        block = tuple(map(round_up, asked, tile))
    else:
        chunk = default_chunk(shape)
        unit = tuple(map(round_up, (1, min(depth, chunk[1]), *chunk[2:]), tile))
        share = Box.of(shape).size // _MIN_BLOCKS
        block = default_block(shape, unit, min(_BLOCK_VALUES // info.channels, share))
    group = job.store.prediction(job.name)
    chunk = dividing_chunk(block, default_chunk(shape))
    array = NewArray(
        group.location / 0, info.axes, group.zarr_format, shape, dtype, block, chunk, info.channels
    )
    (job.store.group / PREDICTIONS).update(lambda attributes: attributes)
    group.update(lambda _: {})
    pyramid = plan_pyramid(info)
    stage = array_stage("predict", array, block, _Write(predicted, array), fingerprint, gpu=gpu)
    write_levels(job, stage, job.run(stage), array, pyramid.shapes[1:])
    group.update(lambda _: group.wrap_ome(pyramid.metadata(job.name, "mean", group.zarr_format)))


def probabilities_or(source: Any, threshold: float, series: int | None) -> Any:
    """What `label` reads: a store's prediction if the threshold is a probability, else `source`."""
    if not (0 < threshold < 1 and isinstance(source, str | os.PathLike) and is_zarr(source)):
        return source
    if series is None and len(zarr_series(source)) > 1:
        return source
    store = Store.open(source, series)
    names = [name for name in store.begun() if find_node(store.prediction(name).location)]
    places = [store.prediction(name).location for name in names]
    if len(names) > 1:
        raise VolprocError(
            f"{source} holds the predictions {', '.join(names)}. Give the path of one, "
            f"such as {places[0]}."
        )
    if not names:
        return source
    say(f"Labelling the prediction {store.choose(names[0])!r}, not the image.")
    return places[0].url
