"""Maps a function over items on Dask. It knows nothing of volumes."""

from __future__ import annotations

import itertools
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import dask.threaded
import numpy as np

from volproc.engine.compute import Compute
from volproc.io.location import StorageError, usable_cores

Item = TypeVar("Item")
Value = TypeVar("Value")

_RETRY_PAUSES_S = (0.1, 1.0)
_WAVE_TASKS = 1024
_worker = threading.local()


class Engine(ABC):
    workers: int
    """How many tasks may run at once."""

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

        Items are drawn only as they are needed. With `gpu`, tasks go to workers that have one.
        """

    def gather(
        self, function: Callable[[Item], Value], items: Iterable[Item], *, gpu: bool = False
    ) -> list[Value]:
        """The results of `function`, in the order of the items. Nothing is recorded."""
        results: dict[int, Value] = {}
        self.map(
            partial(_numbered, function),
            enumerate(items),
            lambda pair: results.update([pair]),
            gpu=gpu,
        )
        return [results[index] for index in range(len(results))]

    def call(self, function: Callable[[], Value], *, gpu: bool = False) -> Value:
        """Run one function on a worker."""
        return self.gather(_call, [function], gpu=gpu)[0]

    @abstractmethod
    def close(self) -> None:
        """Stop whatever the engine started."""


def _numbered(function: Callable[[Item], Value], pair: tuple[int, Item]) -> tuple[int, Value]:
    return pair[0], function(pair[1])


def _call(function: Callable[[], Value]) -> Value:
    return function()


def attempt(function: Callable[[Item], Value], item: Item) -> Value:
    """Run one task, again if storage fails: shared file systems and S3 have passing faults."""
    for pause_s in _RETRY_PAUSES_S:
        try:
            return function(item)
        except (StorageError, OSError):
            time.sleep(pause_s)
    return function(item)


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

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._cancelled = threading.Event()
        self._pool = self._start_pool()
        keep_freed_memory()

    def _start_pool(self) -> ThreadPoolExecutor:
        adopt = partial(setattr, _worker, "cancelled", self._cancelled)
        return ThreadPoolExecutor(self.workers, "volproc", adopt)

    def map(
        self,
        function: Callable[[Item], Value],
        items: Iterable[Item],
        on_result: Callable[[Value], None],
        *,
        gpu: bool = False,
    ) -> None:
        def deliver(key: Any, box: list[Value], *state: Any) -> None:
            on_result(box.pop())  # Dask keeps each task's result until its wave ends

        def boxed(item: Item) -> list[Value]:
            return [attempt(function, item)]

        remaining = iter(items)
        try:
            while wave := list(itertools.islice(remaining, _WAVE_TASKS)):
                graph = {f"task-{i:04}": (partial(boxed, item),) for i, item in enumerate(wave)}
                callbacks = [(None, None, None, deliver, None)]
                dask.threaded.get(graph, list(graph), pool=self._pool, callbacks=callbacks)
        except BaseException:
            self.close()  # no task may write after its run has let go of the lease
            self._cancelled = threading.Event()
            self._pool = self._start_pool()
            raise

    def close(self) -> None:
        self._cancelled.set()
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def start_engine(compute: Compute) -> Iterator[Engine]:
    """Use the cluster that was asked for, else the caller's Dask client, else this machine."""
    engine: Engine | None = None
    if compute.scheduler or compute.cluster or "distributed" in sys.modules:
        from volproc.engine.cluster import connect

        engine = connect(compute)
    engine = engine or EmbeddedEngine(compute.workers or usable_cores())
    try:
        yield engine
    finally:
        engine.close()
