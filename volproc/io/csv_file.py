"""CSV files that are safe to open in a spreadsheet."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from volproc.io.fingerprint import to_json

_FORMULA_START = r"^([=+\-@\t\r])"


def write_csv(path: Path, schema: pa.Schema, batches: Iterable[pa.Table | pa.RecordBatch]) -> int:
    """Write rows as UTF-8, and count them. A column that a batch lacks is left empty.

    Text that a spreadsheet would take for a formula gets an apostrophe in front.
    """
    names = _as_text(pa.array(schema.names, pa.string())).to_pylist()

    def cells(batch: pa.Table | pa.RecordBatch) -> pa.Table:
        columns = [
            batch[field.name].cast(field.type)
            if field.name in batch.schema.names
            else pa.nulls(len(batch), field.type)
            for field in schema
        ]
        return pa.table([_cells(column) for column in columns], names=names)

    rows = 0
    header = cells(schema.empty_table()).schema
    with path.open("wb") as file, pyarrow.csv.CSVWriter(file, header) as writer:
        for batch in batches:
            writer.write(cells(batch))
            rows += len(batch)
    return rows


def _cells(column: pa.Array) -> pa.Array:
    kind = column.type
    if pa.types.is_floating(kind):
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_nested(kind):
        values = column.to_pylist()
        return pa.array([None if v is None else to_json(v).decode() for v in values], pa.string())
    if pa.types.is_primitive(kind):
        return column
    return _as_text(column.cast(pa.string()))


def _as_text(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, _FORMULA_START, r"'\1")
