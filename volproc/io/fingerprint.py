"""Short digests that tell whether two inputs are the same."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import xxhash


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype | Path):
        return str(value)
    raise NotImplementedError(type(value))


def to_json(value: object) -> bytes:
    """Encode JSON-like values, dataclasses, paths and NumPy values."""
    return msgspec.json.encode(value, enc_hook=_plain)


def digest(*parts: object) -> str:
    """Digest anything that `to_json` takes. The order of a mapping's keys does not count."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts, enc_hook=_plain, order="sorted"))


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def digest_files(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Digest the names, sizes and modification times of files, without reading them."""
    state = xxhash.xxh3_128()
    for path in map(Path, paths):
        stat = path.stat()
        state.update(os.fsencode(f"{path.name}\0{stat.st_size}\0{stat.st_mtime_ns}\0"))
    return state.hexdigest()
