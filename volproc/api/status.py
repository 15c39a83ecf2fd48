"""`status`: what is finished in a store, and what is left."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from volproc.api import verb
from volproc.engine.claim import lease_file
from volproc.engine.job import stage_records
from volproc.engine.lease import holder_of
from volproc.engine.records import StageRecords
from volproc.errors import VolprocError
from volproc.io.collection import find_stores
from volproc.io.location import Location, Place
from volproc.io.store import IMAGE_JOB, Store


@verb
def status(store: Place) -> dict[str, Any]:
    """Describe each result of a store, or of each store in a folder. It changes nothing.

    Returns
    -------
    dict
        `finished`, and `results` by name, each with its `state` ("finished", "running", "stopped"
        or "damaged") and its `stages`. An ingested image is the result "image". A folder gives
        `stores` by name in place of `results`.
    """
    return about_each_store(store, _describe, "finished")


def about_each_store(
    place: Place, describe: Callable[[Store], dict[str, Any]], verdict: str
) -> dict[str, Any]:
    """Describe a store, or all in a folder. Their `verdict` holds if it does for every one."""
    stores = find_stores(place)
    if list(stores) == [""]:
        return {"store": str(stores[""]), **describe(Store.open(stores[""]))}
    found = {}
    for name, location in stores.items():
        try:
            found[name] = {"store": str(location), **describe(Store.open(location))}
        except VolprocError as error:
            found[name] = {"store": str(location), verdict: False, "error": str(error)}
    holds = all(one[verdict] for one in found.values())
    return {"store": str(Location.of(place)), verdict: holds, "stores": found}


def public_name(result: str, store: Store) -> str:
    return "image" if result == IMAGE_JOB and "image" not in store.begun() else result


def _describe(store: Store) -> dict[str, Any]:
    results = {public_name(name, store): _result(store, name) for name in store.begun()}
    return {"finished": all(r["state"] == "finished" for r in results.values()), "results": results}


def _result(store: Store, name: str) -> dict[str, Any]:
    record, stages = store.record(name) or {}, stage_records(store, name)
    found: dict[str, Any] = {"state": "stopped"}
    if record.get("finished"):
        sound = all(r.complete and r.damage_file.read() is None for r in stages.values())
        found = {"state": "finished" if sound else "damaged", "summary": record["summary"]}
    elif claim := holder_of(lease_file(store, name)):
        found = {"state": "running", "host": claim.host, "pid": claim.pid}
    shown = ("started", "finished", "identity", "versions", "engine")
    found |= {key: record[key] for key in shown if key in record}
    return found | {
        "stages": {n: _stage(records) for n, records in stages.items() if records.header}
    }


def _stage(records: StageRecords) -> dict[str, Any]:
    blocks, done = records.header.needed if records.header else 0, int(records.done.sum())
    left_s = round(records.seconds / done * (blocks - done), 1) if done else None
    return {
        "blocks": blocks,
        "done": done,
        "seconds": round(records.seconds, 3),
        "seconds_left": left_s,
    }
