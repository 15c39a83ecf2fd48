"""Starts on threads, which cost nothing to start, and moves a long stage to worker processes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import cloudpickle

from volproc.engine.engine import EmbeddedEngine, Item, Value
from volproc.engine.machine import memory_bytes
from volproc.errors import VolprocError

if TYPE_CHECKING:
    from volproc.engine.own_cluster import OwnCluster

GROW_AFTER_S = 10.0
_MAX_FUNCTION_BYTES = 2**26
_PROCESS_BYTES = 2**30


class _Scales:
    """Takes a pickle, and gives up on one that is large, as with a caller's array."""

    size = 0

    def write(self, data: bytes) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _MAX_FUNCTION_BYTES:
            raise OverflowError


def _travels(function: Callable) -> bool:
    with suppress(Exception):
        cloudpickle.dump(function, _Scales())
        return True
    return False


class GrowingEngine(EmbeddedEngine):
    """The threads work on while the processes start. GPU stages stay here, with their models."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._starter = ThreadPoolExecutor(1)
        self._processes: Future[OwnCluster | None] | None = None

    def map(
        self,
        function: Callable[[Item], Value],
        items: Iterable[Item],
        on_result: Callable[[Value], None],
        *,
        gpu: bool = False,
    ) -> None:
        started = time.monotonic()
        can_move = cache(lambda: not gpu and _travels(function))

        def note(value: Value) -> None:
            on_result(value)
            if time.monotonic() - started > GROW_AFTER_S and can_move():
                self._processes = self._processes or self._starter.submit(self._start_processes)
                if cluster := self._started():
                    with suppress(VolprocError):
                        cluster.start_workers()  # again, if they have been given back

        left = self.map_until(function, items, note, lambda: bool(self._ready()) and can_move())
        if left and (cluster := self._started()):
            self.kind = "threads, then local processes"
            cluster.map(function, left, on_result)

    def call(self, function: Callable[[], Value], *, gpu: bool = False) -> Value:
        return super().call(function, gpu=True)  # one task gains nothing by moving

    def _start_processes(self) -> OwnCluster | None:
        from volproc.engine.cluster_file import ClusterFile, Jobs
        from volproc.engine.own_cluster import OwnCluster

        if memory_bytes() < self.workers * _PROCESS_BYTES:
            return None
        cluster = OwnCluster(ClusterFile("local", cpu=Jobs(cores=self.workers)))
        cluster.start_workers()
        return cluster

    def _started(self) -> OwnCluster | None:
        """None also if the processes could not start, which the threads can do without."""
        future = self._processes
        return future.result() if future and future.done() and not future.exception() else None

    def _ready(self) -> OwnCluster | None:
        cluster = self._started()
        return cluster if cluster and 2 * cluster.connected_threads() >= self.workers else None

    def close(self) -> None:
        super().close()
        self._starter.shutdown()
        if cluster := self._started():
            cluster.close()
