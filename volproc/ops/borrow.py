"""Takes a stage's blocks from another result of the store that has already computed them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from volproc.engine.job import Job
from volproc.engine.records import BlockRecord, StageRecords
from volproc.engine.stage import Outcome, Stage
from volproc.grid import Box
from volproc.io.fingerprint import checksum
from volproc.io.location import Location


def find_twin(job: Job, stage: str, fingerprint: str) -> StageRecords | None:
    """The finished stage of this name and fingerprint in another result, if there is one."""
    store = job.store
    for name in store.begun():
        if name != job.name:
            records = StageRecords(store.location, store.work(name) / stage)
            if records.header and records.header.fingerprint == fingerprint and records.complete:
                return records
    return None


@dataclass(frozen=True)
class _CopyBlock:
    compute: Callable[[Box], Outcome]
    root: Location
    theirs: Location
    ours: Location

    def __call__(self, box: Box, block: BlockRecord | None) -> Outcome:
        files = {}
        for file in block.files if block else ():
            data = (self.root / file.key).read()
            if data is None or checksum(data) != file.checksum:
                return self.compute(box)
            files[(self.ours / (self.root / file.key).relative_to(self.theirs)).url] = data
        return Outcome(files, block and block.value)


def borrowing(job: Job, stage: Stage) -> Stage:
    """The stage, copying from its twin if it has one. Its files must all lie in its own folder."""
    twin = find_twin(job, stage.name, stage.fingerprint)
    if twin is None or twin.header is None or twin.header.grid != stage.grid:
        return stage
    task = _CopyBlock(stage.task, job.store.location, twin.folder, job.folder(stage.name).parent)
    return replace(stage, task=task, payload=twin.blocks.get)
