"""Decides whether a result is to be made, and claims it for a job."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from volproc import __version__
from volproc.engine.compute import Compute
from volproc.engine.engine import Engine, attempt, is_out_of_space
from volproc.engine.job import Job, now, stage_records
from volproc.engine.lease import Lease
from volproc.errors import VolprocError
from volproc.io.fingerprint import to_json
from volproc.io.location import Location, StorageError
from volproc.io.store import FORMAT_VERSION, IMAGE_JOB, REJECTED_SUFFIX, Store

_VERSIONED = ("numpy", "torch", "tensorstore", "dask")


def is_intact(store: Store, name: str) -> bool:
    """Whether a result is finished, and its files still look as they were written."""
    return bool((store.record(name) or {}).get("finished")) and all(
        records.header
        and records.complete
        and not records.suspect_blocks()
        and not any(file.damage(store.location) for file in records.header.setup)
        for records in stage_records(store, name).values()
    )


def needs_work(store: Store, name: str, identity: dict[str, Any], overwrite: bool) -> bool:
    """False if this very result is there already. Refuses to replace a different one."""
    return _differs(store, name, identity, overwrite) or overwrite or not is_intact(store, name)


def _differs(store: Store, name: str, identity: dict[str, Any], overwrite: bool) -> bool:
    record = store.record(name)
    if record is None:
        if store.holds(name) and not overwrite:
            raise VolprocError(
                f"{store.location} already has labels or a table named {name!r}, made by another "
                "program. Choose another --name, or replace them with --overwrite."
            )
        return True
    changes = _changes(record["identity"], msgspec.json.decode(to_json(identity)))
    if changes and (record["finished"] or record.get("repairing")) and not overwrite:
        what, other = ("image", "store") if name == IMAGE_JOB else (f"result {name!r}", "--name")
        raise VolprocError(
            f"{store.location} already holds a different {what} (changed: {', '.join(changes)}). "
            f"Replace it with --overwrite, or choose another {other}."
        )
    return bool(changes)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    changes = []
    for key in sorted(before.keys() | after.keys()):
        old, new = before.get(key), after.get(key)
        if old != new:
            nested = key == "parameters" and isinstance(old, dict) and isinstance(new, dict)
            changes += _changes(old, new) if nested else [key]  # type: ignore[arg-type]
    return changes


@contextmanager
def open_job(
    engine: Engine,
    compute: Compute,
    store: Store,
    name: str,
    identity: dict[str, Any],
    provenance: dict[str, Any],
) -> Iterator[Job]:
    """Claim the result `name` and hide it from viewers until `Job.finish`.

    `identity` holds all that decides the answer, and `provenance` whatever else is worth keeping.
    Ask `needs_work` first.
    """
    with _explaining_full_disk(store), _claim(store, name) as fence:
        _differs(store, name, identity, compute.overwrite)  # another run may have just finished
        before = store.record(name) or {}
        was_finished = bool(before.get("finished") or before.get("repairing"))
        record = {
            "format_version": FORMAT_VERSION,
            "name": name,
            "identity": identity,
            "provenance": provenance,
            "versions": _versions(),
            "started": now(),
            "finished": None,
            "repairing": was_finished and not compute.overwrite,
            "stages": before.get("stages", []),
            "tables": before.get("tables", []),
        }
        store.set_listed("results", [name], True)
        job = Job(engine, compute, store, record, fence)
        if name != IMAGE_JOB and (before or store.holds(name)):
            store.retract(name, [name, name + REJECTED_SUFFIX, *record["tables"]])
            if not before:
                store.labels(name).location.delete_folder()
        yield job


def lease_file(store: Store, name: str) -> Location:
    return store.work(name) / "lease.json"


def _claim(store: Store, name: str) -> Lease:
    attempt(store.create)
    return Lease(lease_file(store, name))


@contextmanager
def _explaining_full_disk(store: Store) -> Iterator[None]:
    try:
        yield
    except (StorageError, OSError) as error:
        if not is_out_of_space(error):
            raise
        raise VolprocError(
            f"There is no space left for {store.location}: its disk or your quota is full. "
            "Finished work is kept. Free some space, then repeat the command."
        ) from error


@cache
def _versions() -> dict[str, str]:
    own = {"python": platform.python_version(), "volproc": __version__}
    return own | {package: version(package) for package in _VERSIONED}
