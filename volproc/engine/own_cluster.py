"""A Dask scheduler in this process, with workers that come and go with the work."""

from __future__ import annotations

import logging
import os
import re
import shutil
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import dask
import psutil
from distributed import Client, Scheduler, Security, SpecCluster

from volproc.engine.cluster import GPU, ClusterEngine, Slots
from volproc.engine.cluster_file import BATCH_SYSTEMS, ClusterFile, Jobs
from volproc.engine.launchers import (
    BatchLauncher,
    Launcher,
    ProcessLauncher,
    Site,
    allocated_nodes,
    job_class,
    require_command,
)
from volproc.engine.machine import cores, memory_bytes
from volproc.engine.pool import Pool
from volproc.engine.worker import KEY_FILE, QUIET_DASK, security_from
from volproc.errors import VolprocError, unknown

_ALLOWED_DEATHS = 6
"""Of workers that hold one task, before the task is blamed. Nodes also die for other reasons."""
_TEND_INTERVAL_S = 0.1


def job_sorts(file: ClusterFile) -> list[tuple[Jobs, list[str]]]:
    """Each sort of job, with the command that it runs behind."""
    if file.kind == "allocation":
        return allocated_nodes()
    sorts = [jobs for jobs in (file.cpu, file.gpu) if jobs] or [Jobs()]
    return [(replace(jobs, cores=jobs.cores or cores()), []) for jobs in sorts]


def require_gpu_jobs(file: ClusterFile, device: str) -> None:
    if device.startswith("cuda") and not any(jobs.gpus for jobs, _ in job_sorts(file)):
        raise VolprocError(
            f"--device {device} was asked for, and no job of this cluster has a GPU. "
            "Ask for one, in a cluster file under [gpu], or use --device cpu."
        )


def capacity(file: ClusterFile) -> tuple[int, int | None]:
    """The most tasks that a cluster runs at once, and the least memory that one has."""
    sorts = [jobs for jobs, _ in job_sorts(file)]
    workers = sum(jobs.jobs * (jobs.cores or 1) for jobs in sorts)
    shares = [jobs.memory_bytes // (jobs.cores or 1) for jobs in sorts if jobs.memory_bytes]
    return workers, min(shares, default=memory_bytes() // workers if file.kind == "local" else None)


def _require_batch_system(file: ClusterFile) -> None:
    require_command(job_class(file.kind).submit_command.split()[0], file.kind)
    if not re.fullmatch(r"[\w/.@+=,-]+", file.shared_folder):
        raise VolprocError(
            f"Batch systems cannot keep logs in {file.shared_folder!r}. Set shared_folder to a "
            "path with only letters, digits, dots, dashes and underscores."
        )


class OwnCluster(ClusterEngine):
    """A scheduler runs any code that it is sent, so this one speaks only TLS, with new keys."""

    def __init__(self, file: ClusterFile) -> None:
        self.kind, self._file = file.kind, file
        sorts = job_sorts(file)
        if file.kind in BATCH_SYSTEMS:
            _require_batch_system(file)
        self._wanted = (0, False)
        self._failure: Exception | None = None
        self._closing = threading.Event()
        with ExitStack() as owned:
            folder = self._make_folder(owned)
            cluster = owned.enter_context(self._start_scheduler(folder, len(sorts)))
            self._scheduler: Scheduler = cluster.scheduler
            client = Client(cluster, set_as_default=False)
            owned.callback(client.close)
            site = Site(file, cluster.scheduler_address, folder)
            self._pools = [Pool(_launcher(site, *sort)) for sort in sorts]
            for pool in self._pools:
                owned.callback(pool.close)
            tender = threading.Thread(target=self._tend, daemon=True)
            tender.start()
            owned.callback(tender.join)
            owned.callback(self._closing.set)
            super().__init__(client, owned.pop_all())
        self.workers, self._memory_bytes = capacity(file)

    def slots(self) -> list[Slots]:
        workers = self._connected()
        return [Slots(worker.nthreads, 0, GPU in worker.resources) for worker in workers]

    def connected_threads(self) -> int:
        return self._scheduler.total_nthreads

    def has_gpus(self) -> bool:
        return any(pool.launcher.jobs.gpus for pool in self._pools)

    def worker_memory_bytes(self) -> int | None:
        return self._memory_bytes

    def want(self, tasks: int, gpu: bool) -> None:
        self._wanted = tasks, gpu
        if self._failure:
            raise self._failure

    def start_workers(self) -> None:
        self.want(self.workers, gpu=False)

    def _connected(self) -> list:
        # The scheduler's thread may be changing them. Copying a plain dict is one step.
        return list(dict.values(self._scheduler.workers))

    def _make_folder(self, owned: ExitStack) -> Path:
        parent = None if self.kind == "local" else Path(self._file.shared_folder).expanduser()
        try:
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="volproc-", dir=parent))  # for this user alone
        except OSError as error:
            raise VolprocError(
                f"Cannot write to {parent} ({error.strerror}). Set shared_folder, in a cluster "
                "file, to a folder of yours that every node sees."
            ) from error
        owned.callback(self._clear, folder)
        keys = Security.temporary()
        with open(os.open(folder / KEY_FILE, os.O_WRONLY | os.O_CREAT, 0o600), "w") as key_file:  # noqa: PTH123
            key_file.write(keys.tls_worker_key + keys.tls_worker_cert)
        return folder

    def _clear(self, folder: Path) -> None:
        (folder / KEY_FILE).unlink(missing_ok=True)
        if not self._failure:
            shutil.rmtree(folder, ignore_errors=True)

    def _start_scheduler(self, folder: Path, sorts: int) -> SpecCluster:
        interface = self._file.interface
        if interface and interface not in psutil.net_if_addrs():
            raise unknown("network interface", interface, psutil.net_if_addrs())
        on_only_node = (
            sorts == 1 and "SLURMD_NODENAME" in os.environ
        )  # salloc stays on the login node
        one_machine = self.kind == "local" or (self.kind == "allocation" and on_only_node)
        security = security_from(folder / KEY_FILE)
        options = {
            "host": "127.0.0.1" if one_machine and not interface else None,
            "interface": interface,
            "protocol": "tls",
            "security": security,
            "dashboard": False,
            "dashboard_address": "127.0.0.1:0",
            "allowed_failures": _ALLOWED_DEATHS,
        }
        with dask.config.set(QUIET_DASK):
            return SpecCluster(
                scheduler={"cls": Scheduler, "options": options},
                security=security,
                silence_logs=logging.CRITICAL,
            )

    def _tend(self) -> None:
        """In a thread, so that idle jobs are given back while the coordinator is busy."""
        try:
            while not self._closing.wait(_TEND_INTERVAL_S):
                busy: dict[str, bool] = {}
                for worker in self._connected():
                    job = str(worker.name).partition("/")[0]
                    busy[job] = busy.get(job, False) or bool(worker.processing)
                tasks, gpu = self._wanted
                suited = [pool for pool in self._pools if bool(pool.launcher.jobs.gpus) == gpu]
                for pool in self._pools:
                    asked = tasks if pool in (suited or self._pools) else 0
                    pool.adjust(asked, busy)
                    tasks -= min(asked, pool.threads_a_job * pool.launcher.jobs.jobs)
        except Exception as error:
            self._failure = error


def _launcher(site: Site, jobs: Jobs, prefix: list[str]) -> Launcher:
    if site.file.kind in BATCH_SYSTEMS:
        return BatchLauncher(site, jobs)
    return ProcessLauncher(site, jobs, prefix)
