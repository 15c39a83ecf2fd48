"""Named arrays in one compressed file: how stages hand data to each other."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from imagecodecs import zstd_decode, zstd_encode

from volproc.errors import VolprocError
from volproc.io.location import Location

Arrays = dict[str, np.ndarray]


def encode_arrays(**tables: Mapping[str, np.ndarray]) -> bytes:
    """Encode one or more dicts of arrays, by name."""
    arrays = {
        f"{table}/{index:02}/{name}": np.ascontiguousarray(values)
        for table, columns in tables.items()
        for index, (name, values) in enumerate(columns.items())
    }
    return bytes(zstd_encode(safetensors.numpy.save(arrays), level=1))


def read_arrays(file: Location) -> dict[str, Arrays]:
    try:
        arrays = safetensors.numpy.load(bytes(zstd_decode(file.read() or b"")))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise VolprocError(
            f"{file} is missing or damaged. Run `volproc verify` on its store, then run again."
        ) from error
    tables: dict[str, Arrays] = {}
    for key in sorted(arrays):
        table, _, name = key.split("/", 2)
        tables.setdefault(table, {})[name] = arrays[key]
    return tables
