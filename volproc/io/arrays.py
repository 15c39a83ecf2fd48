"""NumPy, Dask and other sliceable arrays as images."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import xxhash

from volproc.errors import VolprocError
from volproc.io.fingerprint import digest
from volproc.io.series import Region, Series, SeriesImage


def unnamed_axes(ndim: int) -> str:
    return "Q" * (ndim - 2) + "YX"[max(2 - ndim, 0) :]


def _is_dask(array: Any) -> bool:
    return hasattr(array, "__dask_graph__")


def _chunk(array: Any) -> tuple[int, ...]:
    if _is_dask(array):
        return array.chunksize
    return getattr(array, "chunks", None) or (1,) * len(array.shape)


def _read(array: Any, region: Region, out: np.ndarray) -> None:
    part = array[region]
    # This already runs inside a task, which must not wait for other tasks.
    out[...] = part.compute(scheduler="synchronous") if _is_dask(part) else part


class ArrayImage(SeriesImage):
    """A caller's array. Two axes are YX and three are ZYX, unless `axes` names them."""

    def __init__(self, array: Any, axes: str | None = None) -> None:
        if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
            raise VolprocError(
                f"Cannot read a {type(array).__name__} as an image. "
                "Give a path, a URL, or a Zarr, Dask or NumPy array."
            )
        self.array = array
        series = Series(
            name="the array",
            axes=unnamed_axes(len(array.shape)),
            shape=tuple(map(int, array.shape)),
            dtype=np.dtype(array.dtype),
            grain=tuple(map(min, _chunk(array), array.shape)),
            read_into=partial(_read, array),
        )
        super().__init__(series, axes)

    def fingerprint(self) -> str:
        series = self.series
        if _is_dask(self.array):
            return digest(self.array.name, series.axes)
        state = xxhash.xxh3_128()
        for index in np.ndindex(*self.array.shape[:-2]):
            state.update(np.ascontiguousarray(self.array[index]).data)
        return digest(state.hexdigest(), series.axes, series.shape, series.dtype)
