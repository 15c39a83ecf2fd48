"""Seeded trials: break a run of the main job at some moment, resume it, and compare the stores.

Shared by tests/test_faults.py and benchmarks/faults.py. Runs are forked from a server that has
imported torch, so that a trial costs a fraction of a second.
"""

import hashlib
import json
import multiprocessing.forkserver
import os
import random
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import dask
import tifffile

import volproc
from volproc.engine import job
from volproc.io.location import Location, StorageError
from volproc.io.zarr_array import ZarrArray
from volproc.simulate.nerve import simulate_nerve

FAULTS = (
    "kill the run",
    "kill a worker",
    "kill the run and not its workers",
    "interrupt the run",
    "full disk",
    "failing writes",
    "failing reads",
)
ON_CLUSTER = FAULTS[1:3]
BLOCK = (6, 128, 160)
_WRITES = ("write_files", "swap", "delete", "delete_folder")
_PRELOADED = ["fault_trials", "distributed", "volproc.api.run", "volproc.recipes.blebs"]
_PRELOADED += ["volproc.models.bleb_audit", "volproc.io.formats.tiff", "pyarrow.parquet"]


def contents(store):
    """A hash of each file that other programs read."""
    files = (path for path in Path(store).rglob("*") if path.is_file())
    names = {path.relative_to(store).as_posix(): path for path in files}
    return {
        name: hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in names.items()
        if not name.startswith("volproc/")
    }


@dataclass(frozen=True)
class Fault:
    kind: str | None = None
    stage: str = ""
    operation: int = 0
    """It strikes at this write of the stage, counted from 0."""
    delay_s: float = 0.0
    pace_s: float = 0.0
    """Added to each block of that stage, so that it lasts for several records."""
    seed: int = 0
    victim: int = 0


class _Saboteur:
    """Lives in the run's process: logs its writes and blocks, and brings about the fault."""

    def __init__(self, fault, log):
        self.fault, self.struck, self.stage, self.writes = fault, False, "start", 0
        self._log, self._lock = log.open("a", buffering=1), threading.RLock()
        self._dice = random.Random(fault.seed)
        for name in _WRITES:
            self._before(Location, name, self._write)
        self._before(Location, "read", self._read)
        self._before(ZarrArray, "pick", self._read)
        self._before(job.Job, "_begin", lambda _, stage: self._enter(stage.name))
        self._before(job.Job, "finish", lambda *_: self._enter("finish"))
        if fault.kind not in ON_CLUSTER:
            self._watch_blocks()

    def note(self, *event):
        with self._lock:
            self._log.write(json.dumps([time.time(), *event]) + "\n")

    def _before(self, owner, name, hook):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kw: (hook(*args), original(*args, **kw))[1])

    def _watch_blocks(self):
        original = job._BlockRunner.__call__

        def run_block(runner, item):
            time.sleep(self.fault.pace_s * (self.stage == self.fault.stage))
            result = original(runner, item)
            self.note("block", self.stage, item[0])
            return result

        job._BlockRunner.__call__ = run_block

    def _enter(self, stage):
        self.stage, self.writes = stage, 0

    def _write(self, *_):
        fault = self.fault
        with self._lock:
            self.note("write", self.stage)
            if (self.stage, self.writes) == (fault.stage, fault.operation) and not self.struck:
                self.struck = True
                threading.Timer(fault.delay_s, self._strike).start()
            self.writes += 1
        if self.struck and fault.kind == "full disk":
            raise StorageError("Cannot write: No space left on device")
        self._fail_now_and_then("failing writes")

    def _read(self, *_):
        self._fail_now_and_then("failing reads")

    def _fail_now_and_then(self, kind):
        share = (0.03, 0.3, 1.0)[self.fault.seed % 3]
        if self.struck and self.fault.kind == kind and self._dice.random() < share:
            raise StorageError("Input/output error")

    def _strike(self):
        self.note("fault", self.stage)
        if self.fault.kind == "kill a worker":
            os.kill(self.fault.victim, signal.SIGKILL)
        elif self.fault.kind == "interrupt the run":
            os.kill(os.getpid(), signal.SIGINT)
        elif self.fault.kind.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)


def _run(source, store, scheduler, fault, log):
    os.environ["VOLPROC_QUIET"] = "1"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    saboteur = _Saboteur(fault, log)
    where = {"scheduler": scheduler} if scheduler else {"workers": 2}
    try:
        volproc.run("blebs", source, store, model="starter", block=BLOCK, **where)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except (volproc.VolprocError, KeyboardInterrupt) as error:
        saboteur.note("error", str(error))
        os._exit(2)
    saboteur.note("finished", "")


class Trials:
    def __init__(self, folder, client):
        self._folder, self._client = folder, client
        self._source = folder / "nerve.tif"
        image, _ = simulate_nerve(shape=(18, 256, 480), blebs_per_mvox=40, seed=3).arrays()
        tifffile.imwrite(self._source, image, imagej=True, metadata={"axes": "ZYX"})
        status, events = self._attempt("undisturbed", Fault(), None)
        assert status == 0, events[-1:]
        self.expected = contents(folder / "undisturbed")
        self.count = volproc.status(folder / "undisturbed")["results"]["blebs"]["summary"]["count"]
        self._writes = [event[2] for event in events if event[1] == "write"]
        self._blocks = [event[2] for event in events if event[1] == "block"]
        self.stages = list(dict.fromkeys(self._writes))

    def _attempt(self, name, fault, scheduler):
        log = self._folder / f"{name}.log"
        log.unlink(missing_ok=True)
        arguments = (self._source, self._folder / name, scheduler, fault, log)
        process = multiprocessing.get_context("forkserver").Process(target=_run, args=arguments)
        process.start()
        process.join(600)
        process.kill()
        return process.exitcode, [json.loads(line) for line in log.read_text().splitlines()]

    def _draw(self, seed, stage_s):
        """Consecutive seeds go through every pair of a fault and a stage."""
        dice, kind = random.Random(seed), FAULTS[seed % len(FAULTS)]
        stage = self.stages[(seed // len(FAULTS) + 2 * (seed % len(FAULTS))) % len(self.stages)]
        blocks = self._blocks.count(stage)
        if kind in ON_CLUSTER:  # the workers' writes cannot be counted here
            self._client.wait_for_workers(2)
            victim = dice.choice(sorted(self._client.run(os.getpid).values()))
            return Fault(kind, stage, 0, dice.uniform(0, 0.01 + 0.01 * blocks), 0, seed, victim)
        # The last writes of a stage are of its records, whose number depends on the time taken.
        operation = dice.randrange(max(self._writes.count(stage) - 2 * bool(blocks), 1))
        pace_s = 2 * stage_s / blocks if blocks > 1 else 0
        return Fault(kind, stage, operation, dice.uniform(0, 0.004), pace_s, seed)

    def run(self, seed, stage_s=0.0):
        """One trial. `stage_s` slows the stage that is struck to about that long."""
        fault, name = self._draw(seed, stage_s), f"trial-{seed}"
        scheduler = self._client.scheduler.address if fault.kind in ON_CLUSTER else None
        status, broken = self._attempt(name, fault, scheduler)
        resumed_status, resumed = self._attempt(name, Fault(), None)
        blocks = [{tuple(e[2:]): e[0] for e in run if e[1] == "block"} for run in (broken, resumed)]
        struck = [event for event in broken if event[1] == "fault"]
        repeated = blocks[0].keys() & blocks[1].keys()
        ended_at = struck[0][0] if struck else broken[-1][0]
        found, store = contents(self._folder / name), self._folder / name
        outcome = {
            "seed": seed,
            "fault": fault.kind,
            "stage": struck[0][2] if struck else fault.stage,
            "struck": bool(struck) or status == 2,
            "status": status,
            "resumed_status": resumed_status,
            "differing": sorted({name for name, _ in found.items() ^ self.expected.items()}),
            "verified": volproc.verify(store, workers=1)["intact"],
            "repeated_blocks": len(repeated),
            "oldest_repeated_s": max([0, *(ended_at - blocks[0][key] for key in repeated)]),
        }
        shutil.rmtree(store)
        return outcome


def passed(outcome):
    """A run survives its worker, and no fault ends in a traceback."""
    allowed = (0,) if outcome["fault"] == "kill a worker" else (0, 2, -signal.SIGKILL)
    resumed = outcome["resumed_status"] == 0 and outcome["verified"] and not outcome["differing"]
    return resumed and outcome["status"] in allowed


@contextmanager
def fault_trials(folder):
    from distributed import Client, LocalCluster

    multiprocessing.get_context("forkserver").set_forkserver_preload(_PRELOADED)
    # The fork server gets no sys.path but this.
    before = os.environ.get("PYTHONPATH", "")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), before]))
    multiprocessing.forkserver.ensure_running()
    os.environ["PYTHONPATH"] = before
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=50,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield Trials(Path(folder), client)
