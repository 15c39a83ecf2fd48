"""`verify`: reads a store back, and looks for damage."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from volproc.api import verb
from volproc.api.status import about_each_store, public_name
from volproc.engine.claim import lease_file
from volproc.engine.compute import Compute
from volproc.engine.engine import Engine, start_engine
from volproc.engine.job import stage_records
from volproc.engine.lease import holder_of
from volproc.engine.progress import Progress
from volproc.engine.records import FileRecord, StageRecords
from volproc.errors import VolprocError
from volproc.grid import BlockGrid, Box
from volproc.io.location import Location, Place, StorageError
from volproc.io.omezarr import ZarrImage, open_zarr
from volproc.io.store import IMAGE_JOB, Store
from volproc.ops.pyramid import default_block

_READ_VOXELS = 2**24
Damage = dict[str, str]


@verb
def verify(store: Place, **compute: Any) -> dict[str, Any]:
    """Compare every file that volproc wrote with its checksum, in a store or a folder of them.

    An image that another program wrote has no checksums, and is only decoded. What is damaged is
    noted in the store, so that repeating its command repairs those blocks and no others.

    Returns
    -------
    dict
        `intact`; `damaged`, a list with each `file`, its `problem` and its `result`; `unfinished`,
        the results that were checked only as far as they go; and the `files` and `bytes` read.
        A folder gives these for each of its `stores`.
    """
    with start_engine(Compute(**compute)) as engine:
        return about_each_store(store, partial(_verify_store, engine), "intact")


def _verify_store(engine: Engine, store: Store) -> dict[str, Any]:
    found: dict[str, Any] = {"damaged": [], "unfinished": [], "files": 0, "bytes": 0}
    for name in store.begun():
        damaged = _verify_result(engine, store, name, found)
        found["damaged"] += [{"result": public_name(name, store), **one} for one in damaged]
    if IMAGE_JOB not in store.begun() and "volproc" not in store.group.attributes():
        found["damaged"] += [{"result": "image", **one} for one in _decode_image(engine, store)]
    return {"intact": not found["damaged"], **found}


def _verify_result(engine: Engine, store: Store, name: str, found: dict[str, Any]) -> list[Damage]:
    record_key = (store.work(name) / "result.json").relative_to(store.location)
    try:
        record = store.record(name)
    except StorageError:
        raise
    except VolprocError as error:
        return [{"file": record_key, "problem": f"unreadable ({error})"}]
    if record is None and store.holds(name):
        return [{"file": record_key, "problem": "missing"}]
    finished, damaged = bool(record and record["finished"]), []
    if not finished:
        found["unfinished"].append(public_name(name, store))
        if holder_of(lease_file(store, name)):  # its files are changing
            return []
    for stage, records in stage_records(store, name).items():
        if finished and not records.complete:
            folder = records.folder.relative_to(store.location)
            damaged.append({"file": folder, "problem": "missing some of its records"})
        # A run that is under way has taken its label image's metadata away, to hide it.
        if finished or stage != "metadata":
            damaged += _verify_stage(engine, stage, records, finished, found)
    return damaged


def _look_at(root: Location, file: FileRecord) -> tuple[FileRecord, str | None]:
    return file, file.damage(root)


def _verify_stage(
    engine: Engine, name: str, records: StageRecords, finished: bool, found: dict[str, Any]
) -> list[Damage]:
    files = [file for _, file in records.files()]
    if records.header and (finished or files):
        files += records.header.setup
    damaged: list[Damage] = []
    progress = Progress(name, sum(file.size for file in files), "B", report_short=False)

    def note(result: tuple[FileRecord, str | None]) -> None:
        file, problem = result
        progress.advance(file.size)
        found["files"] += 1
        found["bytes"] += file.size
        if problem:
            damaged.append({"file": file.key, "problem": problem})

    try:
        engine.map(partial(_look_at, records.root), files, note)
    finally:
        progress.close()
    with suppress(StorageError):  # a store that cannot be written can still be checked
        if damaged:
            records.damage_file.write_json([one["file"] for one in damaged])
        elif records.damage_file.read() is not None:
            records.damage_file.delete()
    return sorted(damaged, key=lambda one: one["file"])


def _decode_block(image: ZarrImage, box: Box) -> str | None:
    try:
        image.read_channels(box)
    except StorageError as error:
        return f"unreadable ({error})"
    return None


def _decode_image(engine: Engine, store: Store) -> Iterable[Damage]:
    whole = open_zarr(store.location)
    for image in map(whole.level, range(len(whole.levels))):
        shape = image.info.shape
        grid = BlockGrid(shape, default_block(shape, image.grain, _READ_VOXELS))
        problems = engine.gather(partial(_decode_block, image), grid)
        level = image.array.location.relative_to(store.location)
        yield from ({"file": level, "problem": p} for p in dict.fromkeys(filter(None, problems)))
