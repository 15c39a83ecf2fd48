"""Keeps as many jobs alive as the work calls for, and replaces those that end."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass

from volproc.engine.launchers import Launcher
from volproc.errors import VolprocError
from volproc.grid import ceil_div

IDLE_S = 60.0
"""A job that is not needed is kept this long, as the next stage may soon want it."""
_MAX_FAILURES = 3
_SUBMISSIONS_A_STEP = 8
_LOG_LINES = 6
_numbers = itertools.count()


@dataclass
class _Job:
    needed_at: float
    ever_connected: bool = False


class Pool:
    """The jobs of one launcher.

    dask-jobqueue's own scaling is not used: it waits for ever for a job that fails before its
    workers connect, and knows only one sort of job.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.threads_a_job = launcher.jobs.cores or 1
        self._jobs: dict[str, _Job] = {}
        self._failures = 0
        self._started_at = self._next_look_at = self._next_start_at = time.monotonic()
        self._connected: set[str] = set()

    def adjust(self, tasks: int, busy: Mapping[str, bool]) -> None:
        """`busy` says, for each job with a connected worker, whether it is running a task."""
        now, connected = time.monotonic(), self._jobs.keys() & busy.keys()
        wanted = min(ceil_div(tasks, self.threads_a_job), self.launcher.jobs.jobs)
        for name in connected - self._connected:
            self._jobs[name].ever_connected, self._failures = True, 0
        if self._connected - connected:
            self._started_at = self._next_look_at = now
        self._connected = connected
        if len(connected) < len(self._jobs) and now >= self._next_look_at:
            self._drop_ended(now)
        ranked = sorted(self._jobs, key=lambda name: (not busy.get(name), name not in connected))
        for rank, name in enumerate(ranked):
            if rank < wanted or busy.get(name):
                self._jobs[name].needed_at = now
        self._stop([name for name, job in self._jobs.items() if now - job.needed_at > IDLE_S])
        if now >= self._next_start_at:
            self._start(min(wanted - len(self._jobs), _SUBMISSIONS_A_STEP), now)

    def close(self) -> None:
        self._stop(list(self._jobs))

    def _start(self, count: int, now: float) -> None:
        for _ in range(count):
            name = f"volproc-{'gpu' if self.launcher.jobs.gpus else 'cpu'}{next(_numbers)}"
            try:
                self.launcher.start(name)
            except VolprocError:
                # A site may limit a user's jobs, or be busy for a moment.
                self._failures += 1
                if not self._jobs and self._failures >= _MAX_FAILURES:
                    raise
                self._next_start_at = now + (IDLE_S if self._jobs else self._failures)
                return
            self._jobs[name] = _Job(now)
            self._started_at = self._next_look_at = now

    def _stop(self, names: list[str]) -> None:
        self.launcher.stop(names)
        for name in names:
            del self._jobs[name]

    def _drop_ended(self, now: float) -> None:
        # Often just after a change, and seldom while jobs merely wait in the queue.
        self._next_look_at = now + min(
            1 + (now - self._started_at) / 4, self.launcher.look_interval_s
        )
        ended = sorted(self._jobs.keys() - self.launcher.alive() - self._connected)
        failed = [name for name in ended if not self._jobs[name].ever_connected]
        self._stop(ended)
        if failed:
            self._failures += 1
            self._next_start_at = now + (IDLE_S if self._connected else 0)
            if self._failures >= _MAX_FAILURES and not self._connected:
                raise VolprocError(
                    f"Jobs keep ending before their workers connect. {self._last_words(failed[0])}"
                )

    def _last_words(self, name: str) -> str:
        folder = self.launcher.site.folder
        logs = [*folder.glob(f"{name}[.-]*")] or [p for p in folder.iterdir() if p.suffix != ".pem"]
        text = "\n".join(log.read_text(errors="replace") for log in sorted(logs)[-2:])
        if lines := text.strip().splitlines()[-_LOG_LINES:]:
            said = "\n  ".join(lines)
            return f"Check the cluster file against the logs in {folder}, which end:\n  {said}"
        return f"They left no log. Check that nobody cancels them, and that nodes can see {folder}."
