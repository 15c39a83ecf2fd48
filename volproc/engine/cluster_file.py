"""Cluster files: which batch system to ask for workers, and for what."""

from __future__ import annotations

import datetime
import os
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from volproc.engine.compute import MAX_WORKERS
from volproc.errors import VolprocError, unknown
from volproc.io.settings import build_parameters, read_toml

BATCH_SYSTEMS = ("slurm", "pbs", "sge", "lsf")
_KINDS = (*BATCH_SYSTEMS, "allocation", "local")
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MIN_WALLTIME_S = 60
_Count = Annotated[int, Meta(ge=1, le=MAX_WORKERS)]
_Word = Annotated[str, Meta(pattern=r"^[\w.,@:+-]+\Z")]
"""Goes into a job script, where it must stay one word."""
_Line = Annotated[str, Meta(pattern=r"^[^\r\n]*\Z")]


@dataclass(frozen=True)
class Jobs:
    """The jobs of one sort: [cpu] or [gpu]."""

    jobs: _Count = 1
    """The most that are queued or running at once."""
    cores: _Count | None = None
    memory: str | None = None
    walltime: str | None = None
    gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    queue: _Word | None = None
    directives: tuple[_Line, ...] = ()
    """More options for the batch system, as its own header lines give them."""

    @property
    def memory_bytes(self) -> int | None:
        """In powers of 1024, as batch systems count.

        >>> Jobs(memory="1.5 GB").memory_bytes == Jobs(memory="1536M").memory_bytes == 3 * 2**29
        True
        """
        if self.memory is None:
            return None
        match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([MGT])(I?B)?", self.memory.strip().upper())
        if not match or not float(match[1]):
            raise VolprocError(f'memory cannot be {self.memory!r}. Write it as "32 GB".')
        return int(float(match[1]) * 1024 ** (2 + "MGT".index(match[2])))

    @property
    def walltime_s(self) -> int | None:
        """A time such as 10:00 is refused: it is minutes to Slurm and hours to LSF.

        >>> [Jobs(walltime=text).walltime_s for text in ("04:00:00", "1-00:00:00", "90 min")]
        [14400, 86400, 5400]
        """
        if self.walltime is None:
            return None
        text, seconds = self.walltime.strip().lower(), 0
        if clock := re.fullmatch(r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", text):
            parts = zip(clock.groups("0"), "dhms", strict=True)
            seconds = sum(int(count) * _UNIT_S[unit] for count, unit in parts)
        elif span := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*(m|min|minutes?|h|hours?|d|days?)", text):
            seconds = round(float(span[1]) * _UNIT_S[span[2][0]])
        if seconds < _MIN_WALLTIME_S:
            raise VolprocError(
                f"walltime cannot be {self.walltime!r}. Give a minute or more, "
                'as "04:00:00" or "4 h".'
            )
        return seconds


@dataclass(frozen=True)
class ClusterFile:
    kind: str
    cpu: Jobs | None = None
    gpu: Jobs | None = None
    account: _Word | None = None
    interface: _Word | None = None
    """The network that the scheduler and the workers talk over, such as "ib0"."""
    setup: tuple[str, ...] = ()
    """Shell lines that each job runs first, such as `module load cuda`."""
    python: str | None = None
    shared_folder: str = "~/.cache/volproc"
    """Holds the keys and the logs of a run. Every node must see it."""


def read_cluster_file(path: str | os.PathLike[str]) -> ClusterFile:
    content = {key.lower(): value for key, value in read_toml(path).items()}
    try:
        sorts = {sort: _jobs(sort, content.pop(sort)) for sort in ("cpu", "gpu") if sort in content}
        if isinstance(content.get("setup"), str):
            content["setup"] = content["setup"].splitlines()
        if stray := _names(Jobs) & content.keys():
            raise VolprocError(f"Put {', '.join(sorted(stray))} under [cpu] or [gpu].")
        file = build_parameters(ClusterFile, content)
        folder = Path(path).absolute().parent / _expand(file.shared_folder)
        file = replace(file, kind=file.kind.strip().lower(), shared_folder=str(folder), **sorts)  # type: ignore[arg-type]
        _check(file)
    except VolprocError as error:
        raise VolprocError(f"In {path}: {error}") from error
    return replace(file, python=file.python and str(_expand(file.python)))


def _names(kind: type) -> set[str]:
    return {field.name for field in fields(kind)}


def _expand(path: str) -> Path:
    return Path(os.path.expandvars(path)).expanduser()


def _jobs(sort: str, table: Any) -> Jobs:
    if not isinstance(table, dict):
        raise VolprocError(f"{sort} must be a table. Put its settings under a line [{sort}].")
    # TOML reads 04:00:00 without quotes as a time of day.
    table = {
        key.lower(): str(value) if isinstance(value, datetime.time) else value
        for key, value in table.items()
    }
    if isinstance(table.get("directives"), str):
        table["directives"] = table["directives"].splitlines()
    if stray := _names(ClusterFile) & table.keys():
        raise VolprocError(
            f"Put {', '.join(sorted(stray))} above [{sort}], at the top of the file."
        )
    for key, example in (("memory", "32 GB"), ("walltime", "04:00:00")):
        if isinstance(table.get(key), int | float):
            raise VolprocError(f'{key} under [{sort}] has no unit. Write it as "{example}".')
    jobs = build_parameters(Jobs, {"gpus": int(sort == "gpu")}, table)
    if bool(jobs.gpus) != (sort == "gpu"):
        raise VolprocError("Jobs with GPUs go under [gpu], and those without under [cpu].")
    if jobs.cores and jobs.cores < jobs.gpus:
        raise VolprocError(f"[gpu] has {jobs.gpus} GPUs and needs at least as many cores.")
    _ = jobs.memory_bytes, jobs.walltime_s
    return jobs


def _check(file: ClusterFile) -> None:
    if file.kind not in _KINDS:
        raise unknown("kind", file.kind, _KINDS)
    sorts = {sort: jobs for sort in ("cpu", "gpu") if (jobs := getattr(file, sort))}
    if file.kind == "allocation" and sorts:
        raise VolprocError("An allocation has its cores and GPUs already. Remove [cpu] and [gpu].")
    if file.kind not in BATCH_SYSTEMS:
        return
    if not sorts:
        raise VolprocError("Say what each job asks for, under [cpu], [gpu] or both.")
    for sort, jobs in sorts.items():
        if missing := [key for key in ("cores", "memory", "walltime") if not getattr(jobs, key)]:
            raise VolprocError(f"[{sort}] must also set {', '.join(missing)}.")
