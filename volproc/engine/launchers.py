"""Starts, finds and stops jobs of workers: as processes here, or through a batch system."""

from __future__ import annotations

import asyncio
import getpass
import os
import re
import shlex
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volproc.engine import worker
from volproc.engine.cluster_file import ClusterFile, Jobs
from volproc.errors import VolprocError

_RETIRE_EARLY_S = (20, 300)
_COMMAND_TIMEOUT_S = 60


@dataclass(frozen=True)
class Site:
    """Where the jobs of a run find their scheduler, their key and their logs."""

    file: ClusterFile
    address: str
    folder: Path


class Launcher(ABC):
    look_interval_s = 0.0
    """How often `alive` may be asked, once a run is under way."""

    def __init__(self, site: Site, jobs: Jobs) -> None:
        self.site, self.jobs = site, jobs

    def worker_options(self) -> list[str]:
        options = ["--folder", str(self.site.folder), "--gpus", str(self.jobs.gpus)]
        if walltime_s := self.jobs.walltime_s:
            least, most = _RETIRE_EARLY_S
            options += ["--lifetime", str(walltime_s - min(max(walltime_s // 10, least), most))]
        return options

    @abstractmethod
    def start(self, name: str) -> None: ...

    @abstractmethod
    def alive(self) -> set[str]:
        """The jobs that are queued or running."""

    @abstractmethod
    def stop(self, names: list[str]) -> None: ...


class ProcessLauncher(Launcher):
    """Runs each job as a child process, behind a `prefix` such as srun."""

    def __init__(self, site: Site, jobs: Jobs, prefix: list[str]) -> None:
        super().__init__(site, jobs)
        self._prefix = prefix
        self._processes: dict[str, subprocess.Popen] = {}

    def start(self, name: str) -> None:
        file = self.site.file
        command = [*self._prefix, file.python or sys.executable, "-m", worker.__name__]
        command += [self.site.address, "--name", name, "--nthreads", str(self.jobs.cores)]
        command += self.worker_options() + ["--interface", file.interface or ""] * bool(
            file.interface
        )
        # The workers must find whatever this process has imported, a user's own module too.
        paths = {} if file.python else {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with (self.site.folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | paths,
                start_new_session=True,  # Ctrl-C is for the coordinator, which then stops them
            )

    def alive(self) -> set[str]:
        return {name for name, process in self._processes.items() if process.poll() is None}

    def stop(self, names: list[str]) -> None:
        processes = [self._processes.pop(name) for name in names]
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


class BatchLauncher(Launcher):
    """dask-jobqueue writes and submits the job scripts."""

    look_interval_s = 30.0

    def __init__(self, site: Site, jobs: Jobs) -> None:
        super().__init__(site, jobs)
        self._ids: dict[str, str] = {}

    def job(self, name: str) -> Any:
        """A dask-jobqueue job, not yet submitted."""
        site, file, jobs = self.site, self.site.file, self.jobs
        options = _system_options(file, jobs)
        return job_class(file.kind)(
            site.address,
            name=name,
            job_name=name,
            cores=jobs.cores,
            memory=jobs.memory_bytes,
            processes=1,  # the worker program divides the job itself
            queue=jobs.queue,
            interface=file.interface,
            python=shlex.quote(file.python or sys.executable),
            worker_command=worker.__name__,
            worker_extra_args=list(map(shlex.quote, self.worker_options())),
            job_script_prologue=list(file.setup),
            log_directory=str(site.folder),
            **options,
        )

    def start(self, name: str) -> None:
        job = self.job(name)
        try:
            asyncio.run(job.start())
        except (RuntimeError, ValueError) as error:
            answer = str(error).rpartition("stderr:")[2].strip()
            raise VolprocError(
                f"{job.submit_command} refused a job: {answer.rstrip('.')}. Check the cluster file."
            ) from error
        self._ids[name] = job.job_id

    def alive(self) -> set[str]:
        commands = {
            "slurm": ["squeue", "--noheader", "--all", "--format=%i", "--user", getpass.getuser()],
            "lsf": ["bjobs", "-w"],
        }
        listing = _output_of(commands.get(self.site.file.kind, ["qstat"]))
        if listing is None:  # a batch system that does not answer has not ended its jobs
            return set(self._ids)
        listed = set(re.findall(r"^\s*(\d+)", listing, re.MULTILINE))
        return {name for name, job_id in self._ids.items() if job_id in listed}

    def stop(self, names: list[str]) -> None:
        if ids := [self._ids.pop(name) for name in names]:
            _output_of([*shlex.split(job_class(self.site.file.kind).cancel_command), *ids])


def _output_of(command: list[str]) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_COMMAND_TIMEOUT_S
        ).stdout
    return None


def job_class(kind: str) -> Any:
    try:
        from dask_jobqueue import lsf, pbs, sge, slurm
    except ImportError as error:
        raise VolprocError(
            "Batch systems need dask-jobqueue. In volproc's folder, run: pip install '.[cluster]'"
        ) from error
    return {"slurm": slurm.SLURMJob, "pbs": pbs.PBSJob, "sge": sge.SGEJob, "lsf": lsf.LSFJob}[kind]


def require_command(command: str, kind: str) -> None:
    if shutil.which(command) is None:
        raise VolprocError(
            f"A cluster of kind {kind!r} needs the command {command}, which is not on this "
            "machine. Run volproc where jobs are submitted."
        )


def _system_options(file: ClusterFile, jobs: Jobs) -> dict[str, Any]:
    """What each batch system spells in its own way. A user's directive replaces ours."""
    kind, given = file.kind, [re.sub(r"^#\S+\s+", "", line.strip()) for line in jobs.directives]
    minutes, seconds = divmod(jobs.walltime_s or 0, 60)
    clock = f"{minutes // 60:02}:{minutes % 60:02}"
    ours = ["-V"] if kind in ("pbs", "sge") else []  # the others pass on the environment anyway
    if kind == "sge" and not any(line.startswith("-pe") for line in given):
        ours.append(f"-pe smp {jobs.cores}")
    asks_for_gpus = any(re.search(r"gres|--gpus|^-G|^-gpu|gpus?=", line) for line in given)
    if jobs.gpus and not asks_for_gpus and kind != "pbs":
        spelling = {"slurm": "--gres=gpu:{}", "sge": "-l gpu={}", "lsf": '-gpu "num={}"'}
        ours.append(spelling[kind].format(jobs.gpus))
    options: dict[str, Any] = {
        "walltime": clock if kind == "lsf" else f"{clock}:{seconds:02}",
        "account" if kind in ("slurm", "pbs") else "project": file.account,
        "job_extra_directives": ours + given,
    }
    if kind == "pbs" and any("select=" in line for line in given):
        options["job_directives_skip"] = ["select="]
    elif kind == "pbs" and jobs.gpus:
        memory_mb = (jobs.memory_bytes or 0) // 2**20
        options["resource_spec"] = (
            f"select=1:ncpus={jobs.cores}:mem={memory_mb}MB:ngpus={jobs.gpus}"
        )
    return options


def allocated_nodes() -> list[tuple[Jobs, list[str]]]:
    """For each node of the Slurm allocation that we are in, its share and how to get there."""
    environ = os.environ
    if "SLURM_JOB_CPUS_PER_NODE" not in environ:
        raise VolprocError(
            "A cluster of kind 'allocation' runs inside a Slurm job. Start volproc from sbatch "
            "or salloc, or use kind 'slurm' to have it submit jobs."
        )
    require_command("srun", "allocation")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_JOB_CPUS_PER_NODE"])
    cores = [int(count) for count, times in groups for _ in range(int(times or 1))]
    gpus = int(environ.get("SLURM_GPUS_ON_NODE", 0))
    nodes = []
    for node, count in enumerate(cores):
        memory_mb = int(environ.get("SLURM_MEM_PER_NODE", 0)) or (
            count * int(environ.get("SLURM_MEM_PER_CPU", 0))
        )
        jobs = Jobs(cores=count, gpus=gpus, memory=f"{memory_mb} MB" if memory_mb else None)
        one_task = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--cpus-per-task={count}"]
        step = ["srun", *one_task, f"--relative={node}", "--overlap", "--export=ALL"]
        nodes.append((jobs, step))
    return nodes
