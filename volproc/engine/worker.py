"""The program of one job: starts a Dask worker for each core or GPU, and restarts any that dies.

Run as `python -m volproc.engine.worker`, with the options that dask-jobqueue gives a worker.
Dask's nanny is not used: it sets glibc to return memory at once, which slows the networks.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from distributed import Security

KEY_FILE = "key.pem"
QUIET_DASK: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.diagnostics.nvml": False,
}
"""No web pages, and no sampling of what the workers do."""
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MAX_RESTARTS = 10
_POLL_S = 0.1


def security_from(key_file: Path) -> Security:
    """One file holds the run's key and its certificate, and serves every role."""
    from distributed import Security

    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{part}": str(key_file) for role in roles for part in ("key", "cert")}
    return Security(require_encryption=True, tls_ca_file=str(key_file), **files)


def worker_environments(cores: int, gpus: int, given: list[str] | None) -> list[dict[str, str]]:
    """A process for each core or, if there are GPUs, for each of those that the job was `given`.

    >>> [(e["CUDA_VISIBLE_DEVICES"], e["VOLPROC_IO_THREADS"]) for e in
    ...  worker_environments(cores=9, gpus=2, given=["3", "5", "6"])]
    [('3', '4'), ('5', '4')]
    """
    devices = [str(number) for number in range(gpus)] if given is None else given[:gpus]
    if len(devices) < gpus:
        sys.exit(f"This job asked for {gpus} GPUs, and CUDA_VISIBLE_DEVICES gives it {given}.")
    threads = max(cores // gpus, 1) if gpus else 1
    shared = dict.fromkeys(_THREAD_COUNTS, "1") | {"VOLPROC_IO_THREADS": str(threads)}
    return [shared | {"CUDA_VISIBLE_DEVICES": device} for device in devices or [""] * cores]


def _supervise(options: argparse.Namespace) -> int:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    retire_at = time.monotonic() + options.lifetime
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    given = None if listed is None else gpus_in(listed)
    environments = worker_environments(options.nthreads, options.gpus, given)
    restarts = [0] * len(environments)

    def start(slot: int) -> subprocess.Popen:
        own = [
            "--slot",
            f"{slot}.{restarts[slot]}",
            "--lifetime",
            str(retire_at - time.monotonic()),
        ]
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], *own]
        environment = os.environ | environments[slot]
        environment.pop("MALLOC_TRIM_THRESHOLD_", None)
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)

    workers = {slot: start(slot) for slot in range(len(environments))}
    while workers and not stopping.is_set():
        time.sleep(_POLL_S)
        for slot, worker in list(workers.items()):
            if worker.poll() is not None and not stopping.is_set():
                del workers[slot]
                restarts[slot] += 1
                # 0 is retirement, and 1 an error at the start, which would only come again.
                if worker.returncode not in (0, 1) and restarts[slot] <= _MAX_RESTARTS:
                    print(f"Worker {slot} died with {worker.returncode}.", file=sys.stderr)
                    workers[slot] = start(slot)
    for worker in workers.values():
        worker.terminate()
    for worker in workers.values():
        with suppress(subprocess.TimeoutExpired):
            worker.wait(5)
        worker.kill()
        worker.wait()
    return 0


def gpus_in(listed: str) -> list[str]:
    """The devices in a value of CUDA_VISIBLE_DEVICES."""
    names = (name.strip() for name in listed.split(","))
    return [name for name in names if name not in ("", "-1", "NoDevFiles")]


async def _work(options: argparse.Namespace) -> None:
    process = psutil.Process()
    supervisor = process.parent()  # not os.getppid, which on Windows outlives the parent
    import dask
    from distributed import Worker
    from distributed.comm import get_address_host
    from distributed.core import Status
    from distributed.utils import get_ip

    from volproc.engine.cluster import GPU

    dask.config.set(QUIET_DASK)
    worker = await Worker(
        options.scheduler,
        name=f"{options.name}/{options.slot}",
        # One more on a GPU, which has then something to compute while a block is being read.
        nthreads=int(os.environ["VOLPROC_IO_THREADS"]) + bool(options.gpus),
        resources={GPU: 1} if options.gpus else None,
        memory_limit=0,  # it holds no results to spill, and a paused worker would never go on
        security=security_from(options.folder / KEY_FILE),
        interface=options.interface,
        # Only where the scheduler is reached. Dask would listen on every network.
        host=None if options.interface else get_ip(get_address_host(options.scheduler)),
        dashboard_address="127.0.0.1:0",
        death_timeout=options.death_timeout,
    )
    retiring = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: retiring.set())
    while worker.status == Status.running and not retiring.is_set():
        await asyncio.sleep(_POLL_S)
        if time.monotonic() > options.retire_at or process.parent() != supervisor:
            retiring.set()
    if worker.status == Status.running:
        # Said in advance, so that the scheduler does not blame the tasks that it was running.
        with suppress(Exception):
            leaving = worker.scheduler.unregister(
                address=worker.address, expected=True, stimulus_id=f"retire-{worker.name}"
            )
            await asyncio.wait_for(leaving, 3)
    os._exit(0)  # a task that is still running is repeated elsewhere; its writes are atomic


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scheduler")
    parser.add_argument("--name", required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--nthreads", type=int, required=True, help="the job's cores")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--lifetime", type=float, default=float("inf"), help="in seconds")
    parser.add_argument("--death-timeout", type=float, default=60)
    parser.add_argument("--interface")
    parser.add_argument("--slot", help="be this worker of the job")
    options, _ = parser.parse_known_args()
    if not (options.folder / KEY_FILE).exists():
        sys.exit(f"{options.folder} is not there. Its run has ended, or this node cannot see it.")
    if options.slot is None:
        return _supervise(options)
    options.retire_at = time.monotonic() + options.lifetime
    asyncio.run(_work(options))
    return 0


if __name__ == "__main__":
    sys.exit(main())
