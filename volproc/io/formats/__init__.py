"""One module for each file format.

A format's module has `SUFFIXES`, in lower case, and `open_series(path) -> list[Series]`. It is
found by being here. It imports an optional reader inside its functions, through `require`.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from types import ModuleType

from volproc.errors import VolprocError
from volproc.io.series import Series, reading


@cache
def by_suffix() -> dict[str, ModuleType]:
    modules = (
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
        if not module.name.startswith("_")
    )
    return {suffix: module for module in modules for suffix in module.SUFFIXES}


def open_file(path: Path) -> list[Series]:
    """The series of one file, or of the set of files that its metadata names."""
    module = by_suffix().get(path.suffix.lower())
    if module is None:
        raise VolprocError(
            f"Cannot read {path}: it is not in a known image format. Convert it to OME-TIFF or "
            f"OME-Zarr, or give a folder, a Zarr store or one of: {' '.join(sorted(by_suffix()))}."
        )
    with reading(path):
        return [part for series in module.open_series(path) for part in series.split()]


def require(library: str, extra: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise VolprocError(
            f"Reading {path} needs {library}. In volproc's folder, run: pip install '.[{extra}]'"
        ) from error
