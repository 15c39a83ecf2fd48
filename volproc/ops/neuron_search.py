"""Finds the neurons in many small stacks: a batch to a task, and only in those that are new."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import cv2
import msgspec

from volproc.engine.engine import stop_if_cancelled
from volproc.engine.job import Job, stage_records
from volproc.engine.stage import Outcome, Stage
from volproc.errors import VolprocError
from volproc.grid import BlockGrid, Box
from volproc.io.findings import (
    Finding,
    decode_findings,
    encode_findings,
    findings_file,
    pack_neurons,
    read_findings,
)
from volproc.io.fingerprint import checksum, digest
from volproc.io.image import Image
from volproc.io.location import Location
from volproc.io.stacks import Stack, read_stack
from volproc.kernels.neurons import Limits
from volproc.models.file import Model
from volproc.ops.target import Reading

if TYPE_CHECKING:
    from volproc.models.neuron_finder import NeuronFinder

_STAGE = "find"
_BATCHES_A_WORKER = 32
_BATCH_STACKS = (8, 256)
_OPENED_TOGETHER = 8  # headers parse a third faster before the network has flushed the caches


@dataclass(frozen=True)
class Search:
    """All that decides what is found in a stack."""

    model: Model
    limits: Limits
    stride: int
    channel: int | str | None
    device: str

    def in_image(self, image: Image, blank: Finding) -> Finding:
        channels = read_stack(image, self.channel)
        neurons = _finder(self)(channels, image.name)
        return msgspec.structs.replace(
            blank,
            shape=channels[0].shape,
            voxel_size_um=image.info.voxel_size_um,
            packed=pack_neurons(neurons),
        )


def _finder(search: Search) -> NeuronFinder:
    from volproc.models.device import task_device  # a study with nothing new needs no torch

    return _load_finder(search, task_device(search.device))


@lru_cache(maxsize=8)
def _load_finder(search: Search, device: str) -> NeuronFinder:
    from volproc.models.neuron_finder import NeuronFinder

    cv2.setNumThreads(1)
    return NeuronFinder(search.model, search.limits, search.stride, device)


@dataclass(frozen=True)
class _SearchBatch:
    search: Search
    reading: Reading
    folder: Location

    def __call__(self, box: Box, batch: list[tuple[Stack, Finding]]) -> Outcome:
        _finder(self.search)  # a bad model or device is no fault of a stack
        findings: list[Finding] = []
        for first in range(0, len(batch), _OPENED_TOGETHER):
            opened = []
            for stack, blank in batch[first : first + _OPENED_TOGETHER]:
                with _noting_failure(blank, findings):
                    opened.append((self.reading.open(stack.member.source), blank))
            for image, blank in opened:
                stop_if_cancelled()
                with _noting_failure(blank, findings):
                    findings.append(self.search.in_image(image, blank))
        return Outcome({(self.folder / box.start[0]).url: encode_findings(findings)})


@contextmanager
def _noting_failure(blank: Finding, findings: list[Finding]) -> Iterator[None]:
    try:
        yield
    except VolprocError as error:
        findings.append(msgspec.structs.replace(blank, problem=str(error)))


def search_stack(job: Job, image: Image, search: Search, fingerprint: str) -> Finding:
    """Search a stack that is in no study."""
    blank = Finding(Location.of(image.name).name, "", "", image.name, fingerprint)

    def find() -> Outcome:
        task = partial(search.in_image, image, blank)
        finding = job.engine.call(task, gpu=search.device != "cpu")
        return Outcome({findings_file(job.store, job.name).url: encode_findings([finding])})

    job.run_here("findings", fingerprint, find)
    return read_findings(job.store, job.name)[0]


def search_stacks(
    job: Job, stacks: Sequence[Stack], search: Search, reading: Reading, settings: str
) -> tuple[list[Finding], int]:
    """Give a finding for every stack that the study has had, and how many were computed now.

    `settings` is the fingerprint of `search` and `reading`. A stack that failed is tried again.
    One that is gone has failed, so that deleting a bad stack cannot quietly lower an estimate.
    Only `overwrite` forgets it.
    """
    known = _known_findings(job)
    if job.compute.overwrite:
        known = {stack.name: known[stack.name] for stack in stacks if stack.name in known}
    todo = []
    for stack in stacks:
        blank = _blank(stack, settings)
        before = known.get(stack.name)
        if before and before.fingerprint == blank.fingerprint and not before.problem:
            placed = {key: getattr(blank, key) for key in ("animal", "section", "path")}
            known[stack.name] = msgspec.structs.replace(before, **placed)
        else:
            todo.append((stack, blank))

    least, most = _BATCH_STACKS
    size = min(max(len(todo) // (_BATCHES_A_WORKER * job.engine.workers), least), most)
    grid = BlockGrid((len(todo),), (size,))
    # No batch of an earlier run is reused as such: what it found is in `known` already.
    if earlier := stage_records(job.store, job.name).get(_STAGE):
        earlier.erase()
    stage = Stage(
        _STAGE,
        grid,
        _SearchBatch(search, reading, job.folder(_STAGE)),
        digest([blank.fingerprint for _, blank in todo]),
        payload=lambda index: todo[grid.box(index).slices[0]],
        gpu=search.device != "cpu",
        unit="stacks",
    )
    job.run(stage)
    known |= _batch_findings(job)
    findings = [known.pop(stack.name) for stack in stacks] + [_gone(f) for f in known.values()]
    _keep_findings(job, findings)
    return findings, len(todo)


def _keep_findings(job: Job, findings: Iterable[Finding]) -> None:
    file, data = findings_file(job.store, job.name), encode_findings(findings)
    job.run_here("findings", checksum(data), lambda: Outcome({file.url: data}))


def _known_findings(job: Job) -> dict[str, Finding]:
    file = findings_file(job.store, job.name)
    known = {finding.name: finding for finding in decode_findings(file.read()) or ()}
    interrupted = _batch_findings(job)
    if any(
        name not in known or known[name].fingerprint != f.fingerprint
        for name, f in interrupted.items()
    ):
        _keep_findings(job, (known | interrupted).values())
    return known | interrupted


def _batch_findings(job: Job) -> dict[str, Finding]:
    records = stage_records(job.store, job.name).get(_STAGE)
    files = [records.root / file.key for _, file in records.files()] if records else []
    return {f.name: f for file in files for f in decode_findings(file.read()) or ()}


def _blank(stack: Stack, settings: str) -> Finding:
    try:
        fingerprint = digest(settings, stack.member.fingerprint())
    except VolprocError:
        fingerprint = ""  # opening it will say what is wrong
    return Finding(stack.name, stack.animal, stack.section, str(stack.member.source), fingerprint)


def _gone(finding: Finding) -> Finding:
    problem = (
        f"{finding.path} was in this study, and is gone. Put it back, or exclude it. If it was "
        "renamed or never belonged, start afresh with --overwrite."
    )
    return Finding(finding.name, finding.animal, finding.section, finding.path, "", problem)
