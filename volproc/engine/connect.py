"""Finds the Dask cluster that a command is to use."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from distributed import Client, Security, comm

from volproc.engine.cluster import ClusterEngine
from volproc.engine.cluster_file import ClusterFile, read_cluster_file
from volproc.engine.compute import Compute
from volproc.engine.engine import spans_nodes
from volproc.engine.own_cluster import OwnCluster, require_gpu_jobs
from volproc.errors import VolprocError

_CONNECT_TIMEOUT_S = 10


def connect(compute: Compute) -> ClusterEngine | None:
    """None if the command is to run in this process. No job is submitted until there is work."""
    if isinstance(compute.scheduler, Client):
        return ClusterEngine(compute.scheduler)
    if compute.scheduler:
        return _connect_to(str(compute.scheduler))
    if compute.cluster:
        return _start(read_cluster_file(compute.cluster), compute.device)
    if compute.workers:
        return None
    try:
        return ClusterEngine(Client.current())
    except ValueError:
        return _start(ClusterFile("allocation"), compute.device) if spans_nodes() else None


async def _greet(address: str) -> None:
    """A client waits for ever on a port that accepts and says nothing, as the dashboard's does."""
    keys = Security().get_connection_args("client")
    greeting = comm.connect(address, _CONNECT_TIMEOUT_S, **keys)
    await (await asyncio.wait_for(greeting, 2 * _CONNECT_TIMEOUT_S)).close()


def _connect_to(address: str) -> ClusterEngine:

    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread is running a loop already
            thread.submit(asyncio.run, _greet(address)).result()
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise VolprocError(
            f"No Dask scheduler answers at {address} ({str(error) or 'timed out'}). "
            "Give the address that `dask scheduler` printed, such as tcp://node1:8786."
        ) from error
    owned = ExitStack()
    owned.callback(client.close)
    return ClusterEngine(client, owned)


def _start(file: ClusterFile, device: str) -> OwnCluster:
    require_gpu_jobs(file, device)
    return OwnCluster(file)
