"""Runs tasks on a Dask cluster."""

from __future__ import annotations

import asyncio
import itertools
import operator
import pickle
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker
from distributed.comm import CommClosedError

from volproc import __version__
from volproc.engine.engine import Engine, Item, Value, attempt, keep_freed_memory
from volproc.engine.progress import say
from volproc.errors import VolprocError

GPU = "GPU"
"""The Dask resource that marks a worker with a GPU."""
_GPU_SHARE = 2**-10
"""A task claims next to nothing of it, so that others read and write while one computes."""
_BATCH_S = (0.5, 5.0)
_BATCH_S_A_THREAD = 0.01
"""A batch costs the coordinator some milliseconds, so with more workers each must last longer."""
_MAX_BATCH_ITEMS = 512
_SMALL_FUNCTION_BYTES = 2**16
_LOOK_INTERVAL_S = 1.0
_PATIENCE_S = 15.0
_RETRY_PAUSES_S = (0.1, 1.0, 5.0)
_functions: deque[tuple[str, Callable]] = deque(maxlen=4)


@dataclass(frozen=True)
class Slots:
    """The tasks that one worker can run at once."""

    threads: int
    memory_bytes: int
    gpu: bool


@dataclass(frozen=True)
class _Batch:
    """Runs on a worker, which keeps the function: a large one is not sent with every batch."""

    version: str
    token: str
    function: bytes | None
    items: bytes

    def __call__(self) -> tuple[bytes, float] | None:
        """The pickled results and the time that they took. None asks for the function."""
        if self.version != __version__:
            raise VolprocError(
                f"A worker has volproc {__version__}, and this command is {self.version}. "
                "Start the workers from the same environment."
            )
        function = next((known for token, known in _functions.copy() if token == self.token), None)
        if function is None:
            if self.function is None:
                return None
            keep_freed_memory()
            function = pickle.loads(self.function)
            _functions.append((self.token, function))
        started = time.perf_counter()
        items = pickle.loads(self.items)
        values = [attempt(function, item, pauses_s=_RETRY_PAUSES_S) for item in items]
        return cloudpickle.dumps(values), time.perf_counter() - started


class ClusterEngine(Engine):
    """Keeps a few batches in flight for each worker, so the scheduler's memory stays bounded."""

    kind = "scheduler"

    def __init__(self, client: Client, owned: ExitStack | None = None) -> None:
        self.client = client
        self._owned = owned or ExitStack()
        self._had_gpus = False
        self.workers = max(1, sum(worker.threads for worker in self.slots()))

    def slots(self) -> list[Slots]:
        """Those of the workers that are connected now."""
        workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        return [
            Slots(worker["nthreads"], worker["memory_limit"] or 0, GPU in worker["resources"])
            for worker in workers.values()
        ]

    def has_gpus(self) -> bool:
        """Once it had, GPU tasks wait for such workers to come back."""
        self._had_gpus = self._had_gpus or any(worker.gpu for worker in self.slots())
        return self._had_gpus

    def worker_memory_bytes(self) -> int | None:
        shares = [worker.memory_bytes // worker.threads for worker in self.slots()]
        return min(filter(None, shares), default=None)

    def want(self, tasks: int, gpu: bool) -> None:
        """Hear how many tasks are left. A cluster that someone else runs sizes itself."""

    def map(
        self,
        function: Callable[[Item], Value],
        items: Iterable[Item],
        on_result: Callable[[Value], None],
        *,
        gpu: bool = False,
    ) -> None:
        flight = _Flight(self, function, items, gpu and self.has_gpus())
        try:
            while flight.fill():
                for value in flight.land():
                    on_result(value)
        except KilledWorker as error:
            raise VolprocError(
                "Workers keep dying on one block, most often for lack of memory. "
                "Give them more, or a smaller --block, and repeat the command."
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise _lost_scheduler() from error
        finally:
            flight.cancel()

    def close(self) -> None:
        self._owned.close()


def _lost_scheduler() -> VolprocError:
    return VolprocError(
        "The Dask scheduler stopped, or cancelled the tasks. Finished work is kept: "
        "start it again, and repeat the command."
    )


class _Flight:
    """The batches of one `map` that are on the cluster."""

    def __init__(
        self, engine: ClusterEngine, function: Callable, items: Iterable, gpu: bool
    ) -> None:
        self._engine, self._gpu = engine, gpu
        self._token = uuid.uuid4().hex
        try:
            self._function = cloudpickle.dumps(function)
        except (TypeError, pickle.PicklingError) as error:
            raise VolprocError(
                f"The work cannot be sent to other processes ({error}). "
                "Use --workers to run it here."
            ) from error
        self._left = operator.length_hint(items, engine.workers * _MAX_BATCH_ITEMS)
        self._items = iter(items)
        self._flying: dict[Future, list] = {}
        self._batch_items, self._sent, self._threads = 1, 0, 0
        self._looked_at, self._alone_since = -_LOOK_INTERVAL_S, time.monotonic()

    def fill(self) -> bool:
        """Send batches until each thread has one running and one waiting. False at the end."""
        if time.monotonic() - self._looked_at > _LOOK_INTERVAL_S or not self._threads:
            self._look()
        # Smaller towards the end, so that all workers finish together.
        size = max(1, min(self._batch_items, self._left // (4 * self._threads or 1)))
        while len(self._flying) < max(2 * self._threads, 1) and (
            batch := list(itertools.islice(self._items, size))
        ):
            is_small = len(self._function) < _SMALL_FUNCTION_BYTES
            self._send(batch, with_function=is_small or self._sent < self._threads)
        return bool(self._flying)

    def land(self) -> list[Any]:
        """The results that arrive within a moment."""
        landed = []
        for future in wait(self._flying, _LOOK_INTERVAL_S / 4, FIRST_COMPLETED).done:
            batch = self._flying.pop(future)
            if (answer := _answer_of(future)) is None:
                self._send(batch, with_function=True)
                continue
            landed += pickle.loads(answer[0])
            self._left -= len(batch)
            wanted_s = min(max(_BATCH_S_A_THREAD * self._threads, _BATCH_S[0]), _BATCH_S[1])
            fitting = int(wanted_s * len(batch) / max(answer[1], 1e-6))
            self._batch_items = max(1, min(fitting, 2 * len(batch), _MAX_BATCH_ITEMS))
        return landed

    def cancel(self) -> None:
        for future in self._flying:
            future.cancel()
        with suppress(VolprocError):
            self._engine.want(0, self._gpu)

    def _send(self, items: list, *, with_function: bool) -> None:
        function = self._function if with_function else None
        batch = _Batch(__version__, self._token, function, cloudpickle.dumps(items))
        key = f"volproc-{self._token}-{self._sent}"
        client, resources = self._engine.client, {GPU: _GPU_SHARE} if self._gpu else None
        task = client.submit(batch, key=key, resources=resources)
        loop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._flying[asyncio.run_coroutine_threadsafe(_fetch(task), loop)] = items
        self._sent += 1

    def _look(self) -> None:
        if self._engine.client.status != "running":
            raise _lost_scheduler()
        self._engine.want(max(self._left, len(self._flying)), self._gpu)
        slots = self._engine.slots()
        self._threads = sum(worker.threads for worker in slots if worker.gpu or not self._gpu)
        now = self._looked_at = time.monotonic()
        if self._threads:
            self._alone_since = now
        elif now - self._alone_since > _PATIENCE_S:
            say(f"Waiting for a worker{' with a GPU' if self._gpu else ''} to start.")
            self._alone_since = now + 20 * _PATIENCE_S


async def _fetch(task: Awaitable[Value]) -> Value:
    """A result may die with its worker, and be waited for again. The coordinator must not block.

    Dask's own executor would do this, but takes a result that arrives just then for an error.
    """
    return await task


def _answer_of(future: Future) -> tuple[bytes, float] | None:
    try:
        return future.result()
    except (ModuleNotFoundError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "deserialization" not in str(error):
            raise
        raise VolprocError(
            f"The cluster cannot load the work ({error.__cause__ or error}). Its scheduler and "
            "workers need the same Python packages as this command, volproc among them."
        ) from error
