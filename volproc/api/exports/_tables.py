"""The tables of one store or of a collection, as one CSV file."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from volproc.errors import VolprocError
from volproc.io.csv_file import write_csv
from volproc.io.store import Store
from volproc.io.tables import open_table
from volproc.io.zarr_group import ZarrGroup


def find_table(store: Store, name: str | None) -> tuple[ZarrGroup, pa.Schema]:
    """A result's own table, or any other that a finished result lists, such as blebs_rejected."""
    listed = [t for result in store.finished() for t in (store.record(result) or {})["tables"]]
    if name is None or name not in listed:
        name = store.choose(name)
    if name not in listed:
        raise VolprocError(f"The result {name!r} in {store.location} has no table.")
    group = store.table(name)
    with open_table(group) as table:
        return group, table.schema_arrow.remove_metadata()


def write_tables(tables: dict[str, tuple[ZarrGroup, pa.Schema]], path: Path) -> int:
    """Join tables, which are keyed by their `source`. An empty key adds no such column."""

    def batches() -> Iterator[pa.RecordBatch]:
        for source, (group, _) in tables.items():
            with open_table(group) as table:
                for batch in table.iter_batches():
                    if source and "source" not in batch.schema.names:
                        batch = batch.append_column("source", pa.repeat(source, len(batch)))
                    yield batch

    schemas = [pa.schema([("source", pa.string())])] * any(tables)
    schemas += [schema for _, schema in tables.values()]
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise VolprocError(
            f"The tables do not fit together ({error}). Export them apart."
        ) from error
    return write_csv(path, schema, batches())
