"""Runs tasks on a Dask cluster."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from distributed import Client, KilledWorker, as_completed

from volproc.engine.compute import Compute
from volproc.engine.engine import Engine, Item, Value, attempt
from volproc.errors import VolprocError

_CONNECT_TIMEOUT_S = 10
_BATCH_S = 0.5
_MAX_BATCH_ITEMS = 512


def connect(compute: Compute) -> ClusterEngine | None:
    """None if no cluster was asked for and the caller has no client."""
    if isinstance(compute.scheduler, Client):
        return ClusterEngine(compute.scheduler)
    if compute.scheduler:
        owned = ExitStack()
        try:
            client = Client(compute.scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise VolprocError(
                f"No Dask scheduler answers at {compute.scheduler}. Check the address."
            ) from error
        return ClusterEngine(owned.enter_context(client), owned)
    if compute.workers:
        return None
    try:
        return ClusterEngine(Client.current())
    except ValueError:
        return None


def _run_batch(function: Callable[[Item], Value], items: list[Item]) -> tuple[list[Value], float]:
    started = time.perf_counter()
    return [attempt(function, item) for item in items], time.perf_counter() - started


class ClusterEngine(Engine):
    """Keeps a few batches in flight for each worker, so the scheduler's memory stays bounded."""

    def __init__(self, client: Client, owned: ExitStack | None = None) -> None:
        self.client = client
        self._owned = owned or ExitStack()
        self.workers = max(1, sum(client.nthreads().values()))

    def map(
        self,
        function: Callable[[Item], Value],
        items: Iterable[Item],
        on_result: Callable[[Value], None],
        *,
        gpu: bool = False,
    ) -> None:
        remaining, batch_items = iter(items), 1
        flying = as_completed(loop=self.client.loop)
        try:
            while True:
                while flying.count() < 2 * self.workers and (
                    batch := list(itertools.islice(remaining, batch_items))
                ):
                    flying.add(self.client.submit(_run_batch, function, batch, pure=False))
                if flying.is_empty():
                    return
                values, seconds = next(flying).result()
                for value in values:
                    on_result(value)
                fitting = int(_BATCH_S * len(values) / max(seconds, 1e-6))
                batch_items = max(1, min(fitting, 2 * batch_items, _MAX_BATCH_ITEMS))
        except KilledWorker as error:
            raise VolprocError(
                "Workers keep dying on one block, most often for lack of memory. "
                "Give them more, or a smaller --block, and repeat the command."
            ) from error
        finally:
            self.client.cancel(list(flying.futures))

    def close(self) -> None:
        self._owned.close()
