"""Parquet tables, laid out as ngio and Fractal read them."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from volproc.errors import VolprocError
from volproc.io.zarr_array import Files
from volproc.io.zarr_group import ZarrGroup

if TYPE_CHECKING:
    import pandas as pd

_TABLE_FILE = "table.parquet"
Columns = Mapping[str, Any]
"""NumPy arrays, Arrow arrays or lists, by column name."""


def _arrow(values: Any) -> pa.Array:
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
        # pa.array would import pandas, which takes longer than writing most tables.
        buffer = pa.py_buffer(np.ascontiguousarray(values))
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])
    if isinstance(values, np.ndarray) and values.dtype.kind == "b":
        bits = pa.py_buffer(np.packbits(values, bitorder="little"))
        return pa.Array.from_buffers(pa.bool_(), len(values), [None, bits])
    return values if isinstance(values, pa.Array) else pa.array(values)


def text_column(codes: np.ndarray, texts: Iterable[str]) -> pa.Array:
    """The column that has `texts[code]` in each row."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers).take(_arrow(codes))


class ParquetEncoder:
    """Encodes a table from batches of rows. It needs one batch, which may be empty."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._writer: pq.ParquetWriter | None = None

    def add(self, columns: Columns) -> None:
        batch = pa.Table.from_arrays([_arrow(v) for v in columns.values()], names=list(columns))
        if self._writer is None:
            self._writer = pq.ParquetWriter(self._buffer, batch.schema, compression="zstd")
        if len(batch):
            self._writer.write_table(batch)

    def finish(self) -> bytes:
        assert self._writer is not None
        self._writer.close()
        return self._buffer.getvalue()


def encode_table(columns: Columns) -> bytes:
    encoder = ParquetEncoder()
    encoder.add(columns)
    return encoder.finish()


def table_files(group: ZarrGroup, parquet: bytes, labels_name: str | None = None) -> Files:
    """The files of a table. With `labels_name`, each row describes an object of that image."""
    attributes: dict[str, Any] = {
        "type": "generic_table",
        "table_version": "1",
        "backend": "parquet",
    }
    if labels_name is not None:
        attributes |= {
            "type": "feature_table",
            "region": {"path": f"../labels/{labels_name}"},
            "instance_key": "label",
            "index_key": "label",
            "index_type": "int",
        }
    return {(group.location / _TABLE_FILE).url: parquet, **group.files(attributes)}


def open_table(group: ZarrGroup) -> pq.ParquetFile:
    """Open a table, to read all of it, some columns, or batches of rows."""
    file = group.location / _TABLE_FILE
    source = file.path if file.path and file.path.is_file() else file.read()
    if source is None:
        raise VolprocError(f"{file} is missing. Repeat the command that made it.")
    try:
        return pq.ParquetFile(pa.BufferReader(source) if isinstance(source, bytes) else source)
    except (pa.ArrowException, OSError) as error:
        raise VolprocError(f"{file} is damaged. Repeat the command that made it.") from error


def read_table(group: ZarrGroup, columns: list[str] | None = None) -> pd.DataFrame:
    with open_table(group) as file:
        return file.read(columns).to_pandas()
