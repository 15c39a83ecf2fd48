"""What the tests of the engine share. Workers import it, to find the tasks."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from volproc.engine.claim import open_job
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine, stop_if_cancelled
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid
from volproc.io.store import Store

PATIENCE_S = 300
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parent)}


def wait_for(condition):
    """Give the condition's value once it is true. The limit is only there to end a hung test."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        stop_if_cancelled()
        time.sleep(0.02)
    return value


@contextmanager
def started(*arguments, **options):
    """A Python process, which is stopped at the end with all that it has started."""
    process = psutil.Popen(
        [sys.executable, *map(str, arguments)], env=os.environ | ENVIRONMENT, text=True, **options
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, 20)[1]:
                survivor.kill()


def command(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return started("-m", "volproc", *arguments, **pipes)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening_hosts(processes):
    connections = (one for process in processes for one in process.net_connections("tcp"))
    return {one.laddr.ip for one in connections if one.status == psutil.CONN_LISTEN}


def about_worker(_=None):
    names = ("CUDA_VISIBLE_DEVICES", "VOLPROC_IO_THREADS", "OMP_NUM_THREADS", "SLURM_JOB_ID")
    return {"pid": os.getpid(), **{name: os.environ.get(name) for name in names}}


@dataclass(frozen=True)
class Gated:
    """Writes a file for each block and leaves a trace. From `gate_at` on, it waits for a file."""

    folder: object
    traces: Path
    gate_at: int = 10**9
    text: str = "block"

    def __call__(self, box):
        (index,) = box.start
        (self.traces / f"{index}.{os.getpid()}.{time.monotonic_ns()}").touch()
        if index >= self.gate_at:
            wait_for((self.traces / "open").exists)
        return Outcome({(self.folder / index).url: f"{self.text} {index}".encode()}, index)


def traced(traces):
    """The blocks that were started, as often as they were."""
    return sorted(int(path.name.split(".")[0]) for path in traces.glob("*.*"))


@contextmanager
def toy_job(store, identity=None, **options):
    compute, store = Compute(**options), Store.for_output(store, 3)
    with (
        start_engine(compute) as engine,
        open_job(engine, compute, store, "toy", identity or {}, {}) as job,
    ):
        yield job


def run_gated(store, traces, blocks=8, gate_at=10**9, text="block", **options):
    Path(traces).mkdir(exist_ok=True)
    with toy_job(store, **options) as job:
        task = Gated(job.folder("stage"), Path(traces), gate_at, text)
        values = job.run(Stage("stage", BlockGrid((blocks,), (1,)), task, text)).values
        job.finish({"count": len(values)})
    return values


def started_gated(store, traces, **options):
    """`run_gated` in a process of its own, which takes signals as the command does."""
    code = (
        "import clusters, signal\n"
        "for s in signal.SIGINT, signal.SIGTERM: signal.signal(s, signal.default_int_handler)\n"
        f"clusters.run_gated({str(store)!r}, {str(traces)!r}, **{options!r})"
    )
    Path(traces).mkdir(exist_ok=True)
    return started("-c", code, stderr=subprocess.PIPE)
