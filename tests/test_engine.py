"""Stages on one machine: records, resume, leases and progress."""

import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from dataclasses import replace

import msgspec
import numpy as np
import psutil
import pytest
from clusters import run_gated, started_gated, toy_job, traced, wait_for

import volproc
from volproc import VolprocError
from volproc.engine import engine, lease, progress, records
from volproc.engine.engine import EmbeddedEngine
from volproc.engine.records import BlockRecord, StageRecords
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid
from volproc.io.location import Location, StorageError
from volproc.models.file import load_model

ALL = {index: index for index in range(8)}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def traces(tmp_path):
    return tmp_path / "traces"


def done(store):
    if not (store / "volproc/toy/stage/stage.json").exists():
        return 0
    return volproc.status(store)["results"]["toy"]["stages"]["stage"]["done"]


def line(count):
    return BlockGrid((count,), (1,))


@posix
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
def test_a_stopped_run_keeps_its_blocks_and_does_not_block_the_next(store, traces, ending):
    with started_gated(store, traces, gate_at=5, workers=4) as process:
        # No later block finishes, so only the clock can have caused these to be recorded.
        wait_for(lambda: done(store) == 5)
        running = volproc.status(store)["results"]["toy"]
        assert (running["state"], running["pid"]) == ("running", process.pid)
        with pytest.raises(VolprocError, match=rf"Another run \(process {process.pid} "):
            run_gated(store, traces)
        process.send_signal(getattr(signal, ending))
        process.wait()
    assert (store / "volproc/toy/lease.json").exists() == (ending == "SIGKILL")
    assert volproc.status(store)["results"]["toy"]["state"] == "stopped"
    shutil.rmtree(traces)
    assert run_gated(store, traces) == ALL
    assert traced(traces) == [5, 6, 7]


def test_another_fingerprint_leaves_nothing_of_the_old_stage(store, traces):
    run_gated(store, traces)
    run_gated(store, traces, blocks=2, text="new")
    files = sorted((store / "volproc/toy/stage/data").iterdir())
    assert [file.read_text() for file in files] == ["new 0", "new 1"]


@pytest.mark.parametrize("changed", ["model", "threshold", "source"])
def test_a_resumed_run_notices_what_changed(tmp_path, monkeypatch, changed):
    from volproc.ops import label
    from volproc.simulate.nerve import simulate_nerve

    image, _ = simulate_nerve(shape=(12, 96, 160), blebs_per_mvox=150, fill=0.6, seed=1).arrays()
    model = load_model("starter")
    shifted = model.weights["network.head.bias"] + np.float32([0, 3])
    other = {
        "model": {"model": replace(model, weights=model.weights | {"network.head.bias": shifted})},
        "threshold": {"parameters": {"min_planes": 1, "min_voxels": 1, "threshold": 0.05}},
        "source": {"source": image[:, ::-1].copy()},
    }[changed]
    first = {"source": image, "model": model, "parameters": {"min_planes": 1, "min_voxels": 1}}
    output = tmp_path / "a.zarr"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(label, "number_objects", lambda *_: 1 / 0)
        volproc.run("blebs", output=output, **first)
    resumed = volproc.run("blebs", output=output, overwrite=changed == "source", **first | other)
    np.testing.assert_array_equal(resumed.labels, volproc.run("blebs", **first | other).labels)
    assert not np.array_equal(resumed.labels, volproc.run("blebs", **first).labels)
    with pytest.raises(VolprocError, match="already holds a different"):
        volproc.run("blebs", output=output, **first)


def test_a_task_that_outlives_its_run_writes_nothing(store):
    with toy_job(store, workers=1) as job:
        file, claim = job.folder("stage") / 0, store / "volproc/toy/lease.json"

        def overtaken(box):
            claim.write_bytes(msgspec.json.encode(lease.Claim("theirs", "node7", 1, 0)))
            return Outcome({file.url: b"late"})

        with pytest.raises(VolprocError, match="Another run has taken over"):
            job.run(Stage("stage", line(1), overtaken, ""))
    assert file.read() is None
    assert b"theirs" in claim.read_bytes()


def test_a_claim_from_another_machine_holds_only_while_it_beats(tmp_path, monkeypatch):
    file = Location.of(tmp_path / "store/volproc/toy/lease.json")
    claim = lease.Claim("theirs", "node7", 1, 0)
    file.write(msgspec.json.encode(claim))
    with monkeypatch.context() as patch:
        beat = msgspec.json.encode(replace(claim, beats=1))
        patch.setattr(lease, "say", lambda _: file.write(beat))
        with pytest.raises(VolprocError, match="process 1 on node7"), lease.Lease(file):
            pass
    monkeypatch.setattr(lease, "SILENCE_S", 0.1)
    with lease.Lease(file) as fence:
        fence.check()
    assert file.read() is None


def test_of_runs_that_start_together_one_gets_the_lease(tmp_path):
    file, together, holders = Location.of(tmp_path / "lease.json"), threading.Barrier(6), []

    def compete():
        together.wait()
        try:
            with lease.Lease(file):
                holders.append(1)
                together.wait()
        except VolprocError:
            together.wait()

    threads = [threading.Thread(target=compete) for _ in range(6)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(holders) == 1


def test_a_claim_that_this_process_could_not_give_up_does_not_block_it(store, traces, monkeypatch):
    def refuse(_):
        raise StorageError("Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Location, "delete", refuse)
        run_gated(store, traces)
    assert (store / "volproc/toy/lease.json").exists()
    assert run_gated(store, traces) == ALL


def test_storage_is_tried_again_and_a_mistake_is_not():
    calls = []

    def fail(error):
        calls.append(error)
        if len(calls) == 1:
            raise error
        return "done"

    assert engine.attempt(fail, StorageError("timed out")) == "done"
    for error in (VolprocError("wrong"), StorageError("No space left on device")):
        calls.clear()
        with pytest.raises(VolprocError):
            engine.attempt(fail, error)


def test_a_disk_that_really_fills_up(tmp_path, traces):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    try:
        with pytest.raises(VolprocError, match=r"no space left.*repeat the command"):
            run_gated(disk / "a.zarr", traces, text="x" * 20_000, workers=1)
        subprocess.run(["mount", "-o", "remount,size=4m", disk], check=True)
        assert run_gated(disk / "a.zarr", traces, text="x" * 20_000) == ALL
        assert volproc.verify(disk / "a.zarr")["intact"]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_huge_stage_starts_at_once_and_reads_little_ahead(store):
    drawn = []

    def stop(box, payload):
        raise VolprocError("far enough")

    with toy_job(store, workers=2) as job, pytest.raises(VolprocError, match="far enough"):
        job.run(Stage("stage", line(1_000_000), stop, "", payload=drawn.append))
    assert 0 < len(drawn) <= 1024


def test_no_more_tasks_hold_data_than_there_are_workers():
    waiting, most = set(), []
    threads = EmbeddedEngine(3)

    def task(item):
        waiting.add(item)
        most.append(len(waiting))
        return item

    threads.map(task, range(3000), waiting.remove)
    threads.close()
    assert len(most) == 3000 and max(most) <= 3


def test_records_are_merged_survive_damage_and_stay_on_disk(store):
    with toy_job(store) as job:
        stage = job._begin(Stage("stage", line(20_000), print, "print"))
        for index in range(20_000):
            stage.add(index, BlockRecord([records.FileRecord(f"0/c/{index}", 1, "sum")]))
            if index % 100 == 99:
                stage.flush()
    files = sorted((stage.folder / "records").path.iterdir(), key=lambda path: int(path.stem))
    assert len(files) == 200 // 64 + 200 % 64
    tracemalloc.start()
    again = StageRecords(stage.root, stage.folder)
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert again.complete and held_bytes < 20 * 20_000
    assert [file.key for _, file in again.files()] == [f"0/c/{i}" for i in range(20_000)]
    assert again.blocks[777].files[0].key == stage.blocks[777].files[0].key == "0/c/777"
    files[-2].write_bytes(files[-2].read_bytes()[:50])
    lost = np.flatnonzero(~StageRecords(stage.root, stage.folder).done)
    assert lost.tolist() == list(range(19_800, 19_900))


def test_files_left_to_the_cache_are_doubted_after_a_reboot(tmp_path, monkeypatch):
    root = Location.of(tmp_path)
    written = [
        records.write_files(root, {f"{root}/{d}": b"x"}, durable=d)[0] for d in (True, False)
    ]
    monkeypatch.setattr(records, "_booted_at", psutil.boot_time)
    assert [file.is_untouched(root) for file in written] == [True, True]
    monkeypatch.setattr(records, "_booted_at", lambda: 1e12)
    assert [file.is_untouched(root) for file in written] == [True, False]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.delenv("VOLPROC_QUIET", raising=False)
    monkeypatch.setattr(progress, "_LINE_INTERVAL_S", -1)
    shown = progress.Progress("predict", 4_000_000)
    shown.advance(1_000_000)
    wait_for(lambda: shown.advance(0) or screen.getvalue())
    shown.advance(3_000_000)
    shown.close()
    text = screen.getvalue()
    assert "predict" in text and "25%" in text and "100%" in text and "vox/s" in text
    assert ("\r" in text) == terminal
    assert terminal or (" left\n" in text and "took" in text)
