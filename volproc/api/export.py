"""The `export` verb."""

from __future__ import annotations

import filecmp
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from volproc.api import verb
from volproc.errors import VolprocError, unknown
from volproc.io.collection import find_stores
from volproc.io.location import Location, Place
from volproc.io.omezarr import open_zarr
from volproc.io.store import Store
from volproc.ops.result import Result

FORMATS = ("csv", "tiff", "rois", "ctc")
_BY_SUFFIX = {".csv": "csv", ".tif": "tiff", ".tiff": "tiff", ".zip": "rois"}


@verb
def export(
    store: Place | Result,
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    name: str | None = None,
    region: str | Sequence[slice] | None = None,
    with_image: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a result, or those of a folder of stores, for other programs.

    Parameters
    ----------
    output
        A file. It is a folder for "ctc", and for the TIFFs or outlines of several stores.
    format
        "csv", "tiff", "rois" or "ctc". By default, that of the output's suffix.
    name
        Which result, if there are several. For "csv", any table, such as "blebs_rejected".
    region, with_image
        For "tiff": a box as `run` takes one, and whether the image's channels go before the labels.
    overwrite
        Replace files that differ from the new ones.

    Returns
    -------
    dict
        What was written. Its "failed" maps each store that had to be left out to the reason.
    """
    if "://" in os.fspath(output):
        raise VolprocError(f"Cannot export to {output}. Give a path on this machine.")
    target = Path(output).expanduser().absolute()
    format = format or _BY_SUFFIX.get(target.suffix.lower())
    if format is None:
        raise VolprocError(f"Say what {output} should hold, with --format {'|'.join(FORMATS)}.")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if (region is not None or with_image) and format != "tiff":
        raise VolprocError("--region and --with-image go with --format tiff alone.")
    name = name or (store.name if isinstance(store, Result) else None)
    stores = find_stores(store)
    failed: dict[str, str] = {}
    with _staged(target, overwrite) as path:
        if format == "csv":
            from volproc.api.exports._tables import find_table, write_tables

            tables = _each(stores, lambda _, found: find_table(found, name), failed)
            summary: dict[str, Any] = {"rows": write_tables(tables, path)}
        else:
            options = {"region": region, "with_image": with_image} if format == "tiff" else {}
            written = _each(stores, partial(_write, format, name, path, options), failed)
            summary = written.get("") or {"members": written}
    return {"output": str(target), "format": format, **summary, "failed": failed}


def _each(
    stores: dict[str, Location], step: Callable[[str, Store], Any], failed: dict[str, str]
) -> dict[str, Any]:
    """One store's failure does not stop the rest, but that of all is an error."""
    done = {}
    for member, location in stores.items():
        try:
            done[member] = step(member, Store.open(location))
        except VolprocError as error:
            failed[member] = str(error)
    if not done:
        raise VolprocError(next(iter(failed.values())))
    return done


def _write(
    format: str, name: str | None, path: Path, options: dict[str, Any], member: str, store: Store
) -> dict[str, Any]:
    module = import_module(f"volproc.api.exports.{format}")
    if member:
        path = path / f"{member}{module.SUFFIX}"
    # Staged again, so that a member that fails partway leaves no file among the good ones.
    with _staged(path, overwrite=False) as staged:
        if format == "tiff" and name is None and not _has_results(store):
            return module.write_image(open_zarr(store.location), staged, options["region"])
        return module.write(Result(store, store.choose(name)), staged, **options)


def _has_results(store: Store) -> bool:
    return any(not name.startswith("_") for name in store.begun())


@contextmanager
def _staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """Give a path to write a file or a folder at, and move it to `target` once it is whole."""
    nearest = next(folder for folder in target.parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise VolprocError(f"Cannot write in {nearest}. Choose another place for the output.")
    with tempfile.TemporaryDirectory(prefix=".volproc-export-", dir=nearest) as folder:
        staged = Path(folder, target.name)
        yield staged
        files = [staged] if staged.is_file() else [p for p in staged.rglob("*") if p.is_file()]
        moves = {file: target / file.relative_to(staged) for file in files}
        if target.exists() and target.is_dir() != staged.is_dir():
            kind = "folder" if staged.is_dir() else "file"
            raise VolprocError(f"{target} is in the way. Give the path of a {kind} to write.")
        for new, old in moves.items():
            if old.exists() and not overwrite and not filecmp.cmp(new, old, shallow=False):
                raise VolprocError(f"{old} exists, and differs. Replace it with --overwrite.")
        for new, old in moves.items():
            old.parent.mkdir(parents=True, exist_ok=True)
            new.replace(old)
