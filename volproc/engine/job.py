"""A job: the stages that make one result in one store, with resume and provenance."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from volproc.engine.compute import Compute
from volproc.engine.engine import Engine, attempt
from volproc.engine.lease import Fence
from volproc.engine.progress import Progress
from volproc.engine.records import BlockRecord, FileRecord, StageHeader, StageRecords, write_files
from volproc.engine.stage import Outcome, Stage
from volproc.errors import VolprocError
from volproc.grid import BlockGrid
from volproc.io.fingerprint import checksum
from volproc.io.location import Location, StorageError
from volproc.io.store import Store

_RECORD_INTERVAL_S = 1.0
MAX_BLOCKS = 100_000_000


@dataclass(frozen=True)
class _BlockRunner:
    """Runs on a worker: computes a block, and writes its files."""

    task: Callable[..., Outcome]
    grid: BlockGrid
    root: Location
    fence: Fence

    def __call__(self, item: tuple) -> tuple[int, BlockRecord]:
        index, *payload = item
        outcome = self.task(self.grid.box(index), *payload)
        if outcome.files:
            self.fence.check()
        files = write_files(self.root, outcome.files, durable=outcome.durable)
        return index, BlockRecord(files, outcome.value)


@dataclass(frozen=True)
class _Items:
    """The blocks to do, each with its payload, which is made only when it is drawn."""

    indices: np.ndarray
    payload: Callable[[int], Any] | None

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[tuple]:
        return ((i, self.payload(i)) if self.payload else (i,) for i in map(int, self.indices))


def too_many_blocks(grid: BlockGrid) -> str | None:
    if len(grid) <= MAX_BLOCKS:
        return None
    return (
        f"Blocks of {grid.block[-3:]} would make {len(grid):,} tasks, and the limit is "
        f"{MAX_BLOCKS:,}. Use a larger --block."
    )


def stage_records(store: Store, name: str) -> dict[str, StageRecords]:
    """The records of each stage that the result `name` has begun, in order."""
    stages = (store.record(name) or {}).get("stages", [])
    return {stage: StageRecords(store.location, store.work(name) / stage) for stage in stages}


class Job:
    """Made by `claim.open_job`."""

    def __init__(
        self, engine: Engine, compute: Compute, store: Store, record: dict[str, Any], fence: Fence
    ) -> None:
        self.engine, self.compute, self.store = engine, compute, store
        self.name: str = record["name"]
        self._record, self._fence = record, fence
        self._seconds: dict[str, float] = {}
        self._save()

    def folder(self, stage: str) -> Location:
        """Where a stage keeps its intermediate files."""
        return self.store.work(self.name) / stage / "data"

    def grid_of(self, stage: str, fingerprint: str) -> BlockGrid | None:
        """The grid on which a stage with this fingerprint was begun, if it was."""
        header = StageRecords(self.store.location, self.folder(stage).parent).header
        return header.grid if header and header.fingerprint == fingerprint else None

    def run(self, stage: Stage) -> StageRecords:
        """Compute the blocks that are not yet done."""
        records = attempt(self._begin, stage)
        todo = np.arange(len(stage.grid)) if stage.only is None else np.asarray(stage.only, int)
        todo = todo[~records.done[todo]]
        if len(todo):
            self._compute(stage, records, todo)
        self._seconds[stage.name] = round(records.seconds, 3)
        return records

    def run_here(
        self,
        name: str,
        fingerprint: str,
        step: Callable[[], Outcome],
        outputs: Sequence[Location] = (),
    ) -> Any:
        """Run a step once, in the coordinator, and keep its files and value as a stage's are."""
        stage = Stage(name, BlockGrid((1,), (1,)), step, fingerprint, outputs)
        records = attempt(self._begin, stage)
        if not records.complete:
            outcome = step()
            attempt(self._fence.check)
            files = attempt(write_files, records.root, outcome.files)
            records.add(0, BlockRecord(files, outcome.value))
            attempt(records.flush)
        self._seconds[name] = round(records.seconds, 3)
        return records.values.get(0)

    def finish(
        self, summary: dict[str, Any], *, labels: bool = False, tables: Sequence[str] = ()
    ) -> None:
        """List the result's label image and tables, so that viewers see them, and record the end.

        `summary` is what `--json` prints.
        """
        attempt(self._finish, summary, labels, list(tables))

    def _finish(self, summary: dict[str, Any], labels: bool, tables: list[str]) -> None:
        self._fence.check()
        for name in self._record["stages"]:
            if name not in self._seconds:  # left by a run with other parameters
                StageRecords(self.store.location, self.folder(name).parent).erase()
        self._record |= {"tables": tables, "stages": list(self._seconds), "finished": None}
        self._save(durable=False)
        if tables:
            self.store.set_listed("tables", tables, True)
        if labels:
            self.store.set_listed("labels", [self.name], True)
        self._record |= {
            "finished": now(),
            "labels": labels,
            "summary": summary,
            "stage_seconds": self._seconds,
            "engine": {"kind": self.engine.kind, "workers": self.engine.workers},
        }
        self._save()

    def _save(self, *, durable: bool = True) -> None:
        (self.store.work(self.name) / "result.json").write_json(self._record, durable=durable)

    def _begin(self, stage: Stage) -> StageRecords:
        if problem := too_many_blocks(stage.grid):
            raise VolprocError(problem)
        self._fence.check()
        root, folder = self.store.location, self.store.work(self.name) / stage.name
        if stage.name not in self._record["stages"]:
            self._record["stages"].append(stage.name)
            try:
                self._save(durable=False)
            except StorageError:
                self._record["stages"].pop()
                raise
        header = StageHeader(
            stage.fingerprint,
            stage.grid.shape,
            stage.grid.block,
            len(stage.grid if stage.only is None else stage.only),
            [output.relative_to(root) for output in stage.outputs],
            [
                FileRecord(Location(url).relative_to(root), len(data), checksum(data))
                for url, data in stage.setup.items()
            ],
        )
        records = StageRecords(root, folder)
        if records.header != header:
            records.erase()
            for output in stage.outputs:  # an empty block writes nothing over an old file
                output.delete_folder()
            (folder / "stage.json").write_json(header, durable=False)
            records = StageRecords(root, folder)
        if suspects := records.suspect_blocks():
            records.forget(suspects)
            records.damage_file.delete()
        write_files(root, stage.setup)
        return records

    def _compute(self, stage: Stage, records: StageRecords, todo: np.ndarray) -> None:
        progress = Progress(stage.name, stage.grid.voxels_in(todo), stage.unit)

        def note(result: tuple[int, BlockRecord]) -> None:
            records.add(*result)
            progress.advance(stage.grid.box(result[0]).size)
            if failures:
                raise failures[0]

        def flush() -> None:
            if records.has_pending:
                self._fence.check()
                records.flush()

        def keep_flushing() -> None:
            # By the clock: the next block to finish may be minutes away.
            try:
                while not ended.wait(_RECORD_INTERVAL_S):
                    attempt(flush)
            except Exception as error:
                failures.append(error)

        failures: list[Exception] = []
        ended, recorder = threading.Event(), threading.Thread(target=keep_flushing, daemon=True)
        runner = _BlockRunner(stage.task, stage.grid, self.store.location, self._fence)
        recorder.start()
        try:
            try:
                self.engine.map(runner, _Items(todo, stage.payload), note, gpu=stage.gpu)
            finally:
                ended.set()
                recorder.join()
                progress.close()
        except BaseException:
            with suppress(VolprocError):  # the first error is the one to report
                flush()
            raise
        attempt(flush)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
