"""What this process may use of its machine, which in a batch job or a container is not all."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
from dask.system import CPU_COUNT

from volproc.io.location import usable_cores

_FEW_WORKERS = 4
_WORKER_BYTES = 2**29


def memory_bytes() -> int:
    """Dask has this too, in a package that takes half a second to import."""
    slurm_mb = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
        int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    )
    limits = [psutil.virtual_memory().total, slurm_mb * 2**20]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(filter(None, limits))


def cores() -> int:
    """Some sites do not confine a job to its cores, so Slurm's count is heeded too."""
    return min(usable_cores(), CPU_COUNT, int(os.environ.get("SLURM_CPUS_ON_NODE", CPU_COUNT)))


def default_workers() -> int:
    """One a core, unless the memory is too little for so many."""
    return min(cores(), max(memory_bytes() // _WORKER_BYTES, _FEW_WORKERS))
