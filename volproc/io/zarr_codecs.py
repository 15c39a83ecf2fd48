"""Reads through zarr-python what tensorstore cannot: other codecs, and shards fetched whole."""

from __future__ import annotations

import warnings
from typing import Any, Literal

import numpy as np
import tensorstore as ts
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import MemoryStore

from volproc.errors import VolprocError
from volproc.io.location import Location, storage_context


class _LocationStore(MemoryStore):
    """Fetches from a `Location`, so that S3 and HTTP work here as they do elsewhere."""

    def __init__(self, location: Location) -> None:
        super().__init__(read_only=True)
        self._folder = location.folder()
        self._last: tuple[str, bytes | None] = ("", None)

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        last_key, data = self._last  # a shard is asked for in several parts
        if key != last_key:
            found = await self._folder.read(key)
            data = found.value if found.state == "value" else None
            self._last = key, data
        if data is None:
            return None
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range is not None:
            data = data[-byte_range.suffix :]
        return (prototype or zarr.core.buffer.default_buffer_prototype()).buffer.from_bytes(data)


def _names_pickle(metadata: Any) -> bool:
    if isinstance(metadata, dict):
        return any(_names_pickle(value) for key, value in metadata.items() if key != "attributes")
    if isinstance(metadata, list):
        return any(map(_names_pickle, metadata))
    return "pickle" in str(metadata).lower()


def open_with_zarr_python(location: Location, zarr_format: int) -> ts.TensorStore:
    version: Literal[2, 3] = 2 if zarr_format == 2 else 3
    if _names_pickle((location / (".zarray" if version == 2 else "zarr.json")).read_json()):
        raise VolprocError(f"{location} is stored with pickle, which could run code. Convert it.")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about others' metadata
        array = zarr.open_array(_LocationStore(location), mode="r", zarr_format=version)

    def read(domain: ts.IndexDomain, out: np.ndarray, _: object) -> None:
        out[...] = array[domain.index_exp]

    return ts.virtual_chunked(
        read,
        dtype=array.dtype.newbyteorder("="),
        shape=array.shape,
        # Whole shards, as a shard is fetched whole.
        chunk_layout=ts.ChunkLayout(read_chunk_shape=array.shards or array.chunks),
        context=storage_context(),
    )
