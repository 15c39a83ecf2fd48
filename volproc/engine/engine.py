"""Maps a function over items on Dask. It knows nothing of volumes."""

from __future__ import annotations

import itertools
import os
import re
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import dask.threaded
import numpy as np

from volproc.engine.compute import Compute
from volproc.engine.machine import default_workers, memory_bytes
from volproc.io.location import StorageError

Item = TypeVar("Item")
Value = TypeVar("Value")

MAX_THREADS = 4
"""More threads than this wait for the interpreter's lock, and a long stage moves to processes."""
_RETRY_PAUSES_S = (0.1, 1.0)
_WAVE_TASKS = 1024
_worker = threading.local()


class Engine(ABC):
    workers: int
    """How many tasks may run at once."""
    kind: str
    """Where they run, for a result's provenance."""

    @abstractmethod
    def map(
        self,
        function: Callable[[Item], Value],
        items: Iterable[Item],
        on_result: Callable[[Value], None],
        *,
        gpu: bool = False,
    ) -> None:
        """Call `function` on each item, and hand the results to `on_result` here, in any order.

        Items are drawn only as they are needed; a length, if they have one, sizes a cluster.
        With `gpu`, tasks go to the workers that have a GPU, if any have.
        """

    def gather(
        self, function: Callable[[Item], Value], items: Iterable[Item], *, gpu: bool = False
    ) -> list[Value]:
        """The results of `function`, in the order of the items. Nothing is recorded."""
        results: dict[int, Value] = {}
        self.map(
            partial(_numbered, function),
            list(enumerate(items)),
            lambda pair: results.update([pair]),
            gpu=gpu,
        )
        return [results[index] for index in range(len(results))]

    def call(self, function: Callable[[], Value], *, gpu: bool = False) -> Value:
        """Run one function on a worker."""
        return self.gather(_call, [function], gpu=gpu)[0]

    @abstractmethod
    def worker_memory_bytes(self) -> int | None:
        """The memory that each running task has, if it is known."""

    @abstractmethod
    def close(self) -> None:
        """Stop whatever the engine started."""


def _numbered(function: Callable[[Item], Value], pair: tuple[int, Item]) -> tuple[int, Value]:
    return pair[0], function(pair[1])


def _call(function: Callable[[], Value]) -> Value:
    return function()


def is_out_of_space(error: BaseException) -> bool:
    """tensorstore gives the system's error only as text."""
    return bool(re.search(r"No space left|quota exceeded|not enough space", str(error), re.I))


def attempt(
    function: Callable[..., Value], *arguments: Any, pauses_s: Sequence[float] = _RETRY_PAUSES_S
) -> Value:
    """Call a function, again if storage fails: shared file systems and S3 have passing faults."""
    for pause_s in pauses_s:
        try:
            return function(*arguments)
        except (StorageError, OSError) as error:
            if is_out_of_space(error):
                raise
        time.sleep(pause_s)
        stop_if_cancelled()
    return function(*arguments)


def stop_if_cancelled() -> None:
    """Long tasks call this now and then, so that Ctrl-C does not have to wait for them."""
    if getattr(_worker, "cancelled", None) and _worker.cancelled.is_set():
        raise KeyboardInterrupt


def keep_freed_memory() -> None:
    """Have glibc reuse buffers of up to 32 MB, and not map fresh pages for each one.

    Freeing one block that large raises its thresholds. Page faults cost BlebNet a third otherwise.
    """
    np.empty(31 * 2**20, np.uint8)


class EmbeddedEngine(Engine):
    """Dask's threaded scheduler. The heavy libraries release the GIL, and load only once."""

    kind = "threads"

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._start_pool()
        keep_freed_memory()

    def _start_pool(self) -> None:
        self._cancelled = threading.Event()
        adopt = partial(setattr, _worker, "cancelled", self._cancelled)
        self._pool = ThreadPoolExecutor(self.workers, "volproc", adopt)

    def _stop_pool(self) -> None:
        self._cancelled.set()
        self._pool.shutdown(cancel_futures=True)

    def map(
        self,
        function: Callable[[Item], Value],
        items: Iterable[Item],
        on_result: Callable[[Value], None],
        *,
        gpu: bool = False,
    ) -> None:
        self.map_until(function, items, on_result, lambda: False)

    def map_until(
        self,
        function: Callable[[Item], Value],
        items: Iterable[Item],
        on_result: Callable[[Value], None],
        should_stop: Callable[[], bool],
    ) -> Iterator[Item] | None:
        """As `map`, but start no task once `should_stop`. Give the items that are then left."""
        left: list[Item] = []

        def boxed(item: Item) -> list[Value]:
            if should_stop():
                left.append(item)
                return []
            return [attempt(function, item)]

        def deliver(key: Any, box: list[Value], *state: Any) -> None:
            if box:
                on_result(box.pop())  # Dask keeps each task's result until its wave ends

        remaining = iter(items)
        wave_tasks = max(_WAVE_TASKS, 16 * self.workers)
        try:
            while not left and (wave := list(itertools.islice(remaining, wave_tasks))):
                graph = {f"task-{i:05}": (partial(boxed, item),) for i, item in enumerate(wave)}
                callbacks = [(None, None, None, deliver, None)]
                dask.threaded.get(graph, list(graph), pool=self._pool, callbacks=callbacks)
        except BaseException:
            self._stop_pool()  # no task may write after its run has let go of the lease
            self._start_pool()
            raise
        return itertools.chain(left, remaining) if left else None

    def worker_memory_bytes(self) -> int:
        return memory_bytes() // self.workers

    def close(self) -> None:
        self._stop_pool()


def spans_nodes() -> bool:
    """Whether this is the script of a Slurm job on several nodes, and not one of its many tasks."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > 1 and tasks == 1


@contextmanager
def start_engine(compute: Compute) -> Iterator[Engine]:
    """Use the cluster asked for, else the caller's client, else the allocation or this machine."""
    engine: Engine | None = None
    if compute.scheduler or compute.cluster or "distributed" in sys.modules or spans_nodes():
        from volproc.engine.connect import connect

        engine = connect(compute)
    workers = compute.workers or default_workers()
    if engine is None and workers > MAX_THREADS:
        from volproc.engine.growing import GrowingEngine

        engine = GrowingEngine(workers)
    engine = engine or EmbeddedEngine(workers)
    try:
        yield engine
    finally:
        engine.close()
