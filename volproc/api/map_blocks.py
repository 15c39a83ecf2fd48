"""`map_blocks`: applies the caller's own function to a volume of any size."""

from __future__ import annotations

import inspect
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from dask.base import tokenize

from volproc.api import verb
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine
from volproc.errors import VolprocError
from volproc.grid import Box, Shape, round_up
from volproc.io.fingerprint import digest
from volproc.io.image import Channel, Image
from volproc.io.location import Location, Place
from volproc.io.planes import signal_channel
from volproc.io.store import Store
from volproc.ops.ingest import ingest_image
from volproc.ops.result import Volume
from volproc.ops.target import Reading, zarr_format_of

Function = Callable[[np.ndarray], Any]
_PROBE = (1, 16, 128, 128)


class _Mapped(Image):
    """The function's output as a lazy image, so that storing it is an ingest."""

    def __init__(self, function: Function, channel: Channel, halo: Shape, dtype: Any) -> None:
        self._function, self._channel, self._halo = function, channel, halo
        source = channel.image
        self.name = f"{getattr(function, '__name__', 'a function')} of {source.name}"
        self.grain = (1, *map(round_up, _PROBE[1:], source.grain[1:]))
        dtype = dtype or self._apply(Box.of(_PROBE).clip(channel.shape)).dtype
        self.info = replace(
            source.info,
            dtype=np.dtype(np.uint8 if np.dtype(dtype) == bool else dtype),
            axes=source.info.axes.replace("C", ""),
            channels=1,
            channel_names=(),
            rgb=False,
        )

    def fingerprint(self) -> str:
        text = ""
        with suppress(TypeError, OSError):  # an importable function is tokenized by name alone
            text = inspect.getsource(getattr(self._function, "func", self._function))
        source = self._channel.image.fingerprint(), self._channel.index
        return digest(source, tokenize(self._function), text, self._halo)

    def read(self, box: Box, channel: int) -> np.ndarray:
        return self._apply(box).astype(self.info.dtype, copy=False)

    def _apply(self, box: Box) -> np.ndarray:
        grown = box.grow(self._halo).clip(self._channel.shape)
        results = []
        for volume in self._channel.read(grown):
            given = np.array(volume if "Z" in self._channel.image.info.axes else volume[0])
            result = np.asarray(self._function(given))
            if result.shape != given.shape:
                raise VolprocError(
                    f"The function was given a block of {given.shape} and returned "
                    f"{result.shape}. It must return an array of the same shape."
                )
            results.append(result.reshape(volume.shape)[box.slices_in(grown)[1:]])
        return np.stack(results)


@verb
def map_blocks(
    function: Function,
    source: Any,
    output: Place | None = None,
    *,
    halo: int | Sequence[int] = 0,
    dtype: Any = None,
    channel: int | str | None = None,
    series: int | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
    ngff: str = "0.5",
    **compute: Any,
) -> Volume:
    """Apply `function` to each block of a channel, and store the result as OME-Zarr, with resume.

    Parameters
    ----------
    function
        Maps a (z, y, x) array, or (y, x) for a 2D image, to one of the same shape.
    output
        A new store. Without it, a temporary one, which lasts as long as the returned volume.
    halo
        How far the function looks, in voxels: one number, or (z, y, x). Blocks come with that
        much real data round them, and with none past the volume's border. So the result is that
        of one call on the whole volume.
    dtype
        Of the result. By default, what the function gives for a small corner of the volume.

    Examples
    --------
    >>> map_blocks(np.sqrt, np.full((2, 3, 4), 9.0))[1, 2].tolist()
    [3.0, 3.0, 3.0, 3.0]
    """
    options = Compute(**compute)
    reach = np.asarray(halo)
    if reach.shape not in ((), (3,)) or reach.dtype.kind not in "iu" or (reach < 0).any():
        raise VolprocError(f"halo must be one or three whole numbers from 0, not {halo}.")
    image = Reading(series, axes, voxel_size_um).open(source)
    halo_tzyx = (0, *np.broadcast_to(reach, 3).tolist())
    mapped = _Mapped(function, signal_channel(image, channel), halo_tzyx, dtype)
    scratch = None
    if output is None:
        scratch = tempfile.TemporaryDirectory(prefix="volproc-")
        output = Path(scratch.name, "mapped.ome.zarr")
    if Location(image.name).is_within(Location.of(output)):
        raise VolprocError(f"{output} holds the source, which is never changed. Give a new store.")
    store = Store.for_output(output, zarr_format_of(ngff))
    with start_engine(options) as engine:
        return Volume(ingest_image(engine, options, mapped, store), store, scratch)
