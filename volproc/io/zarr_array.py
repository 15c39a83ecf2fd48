"""One Zarr array, read and encoded through tensorstore on (t, z, y, x) boxes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts

from volproc.grid import Box, Shape, fit_block
from volproc.io.location import Location, storage_context, storage_errors

Files = dict[str, bytes]
"""File contents by absolute path or URL: what a task hands the engine to write."""

_PIECE_BYTES = 2**24
_DRIVERS = {2: "zarr", 3: "zarr3"}
METADATA_NAMES = {2: ".zarray", 3: "zarr.json"}


class Blosc(NamedTuple):
    cname: str
    clevel: int
    shuffle: str


SMALL_BLOSC = Blosc("zstd", 1, "shuffle")
FAST_BLOSC = Blosc("lz4", 1, "bitshuffle")
"""Four times as fast, and as small on camera noise, but not on flat or 8-bit images."""


@dataclass(frozen=True)
class ZarrArray:
    location: Location
    axes: str
    """A letter of "TCZYX" for each dimension, in stored order."""
    zarr_format: int

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_array"}

    @cached_property
    def _array(self) -> ts.TensorStore:
        spec = {"driver": _DRIVERS[self.zarr_format], "kvstore": self.location.spec()}
        with storage_errors("open", self.location):
            try:
                array = ts.open(spec, read=True, context=storage_context()).result()
                # Reading part of a shard takes a range request, which simple servers ignore.
                if self.zarr_format == 2 or self.location.serves_ranges():
                    return array
            except ValueError as error:
                if "Error parsing object member" not in str(error):
                    raise
            from volproc.io.zarr_codecs import open_with_zarr_python

            return open_with_zarr_python(self.location, self.zarr_format)

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype.numpy_dtype

    @property
    def shape(self) -> Shape:
        return self.tzyx(self._array.shape)

    @property
    def channels(self) -> int:
        return self._array.shape[self.axes.index("C")] if "C" in self.axes else 1

    @property
    def chunk(self) -> Shape:
        return self.tzyx(self._array.chunk_layout.read_chunk.shape or self._array.shape)

    def tzyx(self, values: Sequence[Any], missing: Any = 1) -> tuple:
        """Rearrange a value for each stored dimension as (t, z, y, x)."""
        return tuple(values[self.axes.index(a)] if a in self.axes else missing for a in "TZYX")

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        max_voxels = _PIECE_BYTES // self.dtype.itemsize
        if box.size <= max_voxels or not self.location.path:
            return self.pick(box.slices, channel)
        # In one read, every chunk's buffers are fresh pages, which cost as much as decoding.
        piece = fit_block(self.shape, self.chunk, max_voxels, (3, 2, 1, 0))
        values = np.empty(box.shape, self.dtype)
        target = ts.array(values, copy=False, write=True, context=storage_context())
        with storage_errors("read", self.location):
            source = _as_tzyx(self._array, self.axes, channel)
            for part in (whole & box for whole in box.tiles(piece)):
                target[part.slices_in(box)].write(source[part.slices]).result()
        return values

    def pick(self, indices: Sequence[slice | np.ndarray], channel: int = 0) -> np.ndarray:
        """Read the voxels at a slice or an index array for each of (t, z, y, x)."""
        with storage_errors("read", self.location):
            return _as_tzyx(self._array, self.axes, channel).oindex[tuple(indices)].read().result()


def _as_tzyx(array: ts.TensorStore, axes: str, channel: int) -> ts.TensorStore:
    if "C" in axes:
        array, axes = array[ts.d[axes.index("C")][channel]], axes.replace("C", "")
    for axis in "TZ":
        if axis not in axes:
            array, axes = array[ts.newaxis][0:1], axis + axes
    return array.transpose([axes.index(axis) for axis in "TZYX"])


@dataclass(frozen=True)
class NewArray:
    """An array to be written. Its files are encoded in memory, and the engine stores them.

    So no file is ever read, changed and written back, which two writers could not do safely.
    """

    location: Location
    axes: str
    zarr_format: int
    shape: Shape
    dtype: np.dtype
    shard: Shape
    """What one file holds in Zarr 3. Zarr 2 has no shards, and a file is a chunk."""
    chunk: Shape
    channels: int = 1
    sparse: bool = False
    """Mostly zeros, as masks and labels are."""
    blosc: Blosc = SMALL_BLOSC

    @property
    def stored(self) -> ZarrArray:
        return ZarrArray(self.location, self.axes, self.zarr_format)

    def metadata_file(self) -> Files:
        return self._files(self._in_memory(), metadata=True)

    def encode(self, pieces: Iterable[tuple[Box, np.ndarray]], channel: int = 0) -> Files:
        """Encode the files that the pieces touch. The rest of those files is zero."""
        array = self._in_memory()
        with ts.Transaction() as transaction:
            view = _as_tzyx(array.with_transaction(transaction), self.axes, channel)
            for box, values in pieces:
                view[box.slices].write(values, can_reference_source_data_indefinitely=True).result()
        return self._files(array, metadata=False)

    def _files(self, array: ts.TensorStore, *, metadata: bool) -> Files:
        memory: Any = array.kvstore
        return {
            f"{self.location}/{key.decode()}": memory.read(key).result().value
            for key in memory.list().result()
            if (key.decode() == METADATA_NAMES[self.zarr_format]) == metadata
        }

    def _in_memory(self) -> ts.TensorStore:
        spec = {
            "driver": _DRIVERS[self.zarr_format],
            "kvstore": {"driver": "memory"},
            "metadata": self._zarr3_metadata() if self.zarr_format == 3 else self._zarr2_metadata(),
        }
        context = ts.Context({"memory_key_value_store": {}}, storage_context())
        return ts.open(spec, create=True, dtype=self.dtype, context=context).result()

    def _on_axes(self, tzyx: Shape, channels: int = 1) -> list[int]:
        sizes = dict(zip("TZYX", tzyx, strict=True), C=channels)
        return [int(sizes[axis]) for axis in self.axes]

    def _zarr3_metadata(self) -> dict[str, Any]:
        little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
        blosc = self.blosc._asdict()
        compressor = (
            {"name": "zstd", "configuration": {"level": 1}}
            if self.sparse
            else {"name": "blosc", "configuration": blosc}
        )
        sharding = {
            "chunk_shape": self._on_axes(self.chunk),
            "codecs": [little_endian, compressor],
            "index_codecs": [little_endian, {"name": "crc32c"}],
        }
        return {
            "shape": self._on_axes(self.shape, self.channels),
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": self._on_axes(self.shard)},
            },
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": list(self.axes.lower()),
        }

    def _zarr2_metadata(self) -> dict[str, Any]:
        shuffle = {"shuffle": 1, "bitshuffle": 2}[self.blosc.shuffle]
        return {
            "shape": self._on_axes(self.shape, self.channels),
            "chunks": self._on_axes(self.chunk),
            "compressor": {"id": "blosc", **self.blosc._asdict(), "shuffle": shuffle},
            "dimension_separator": "/",
            "dtype": np.dtype(self.dtype).newbyteorder("<").str,
            "fill_value": False if self.dtype == bool else 0,
        }


def dividing_chunk(shard: Shape, wanted: Shape) -> Shape:
    """The chunk nearest to `wanted` that divides `shard`.

    >>> dividing_chunk((1, 7, 1000, 1009), (1, 16, 128, 128))
    (1, 7, 125, 1009)
    """
    return tuple(
        next((d for d in range(min(size, want), want // 4, -1) if size % d == 0), size)
        for size, want in zip(shard, wanted, strict=True)
    )
