"""Dask clusters: a caller's, a separately started one, and volproc's own processes."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import dask
import numpy as np
import psutil
import pytest
from clusters import (
    about_worker,
    is_gone,
    listening_hosts,
    run_gated,
    started,
    started_gated,
    traced,
    wait_for,
)
from distributed import Client, LocalCluster, get_worker
from servers import bucket, s3_endpoint  # noqa: F401

import volproc
from volproc import VolprocError
from volproc.cli import main
from volproc.engine import growing, pool
from volproc.engine.cluster import ClusterEngine
from volproc.engine.cluster_file import ClusterFile, Jobs
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine
from volproc.engine.own_cluster import OwnCluster
from volproc.simulate.nerve import simulate_nerve

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")


@pytest.fixture
def client():
    with (
        ExitStack() as settings,
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=50,
        ) as cluster,
        Client(cluster) as connected,
    ):
        yield connected
        if connected.cluster.scheduler.status.name == "closed":  # or closing would wait for it
            settings.enter_context(dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}))


def test_the_callers_client_is_used_and_left_open(client):
    mask = np.random.default_rng(0).random((8, 40, 40)) > 0.9
    result = volproc.label(mask, block=(4, 16, 16))
    assert result.record["engine"] == {"kind": "scheduler", "workers": 2}
    here = volproc.label(mask, workers=1)
    assert here.record["engine"]["kind"] == "threads"
    np.testing.assert_array_equal(result.labels, here.labels)
    assert client.submit(abs, -1).result() == 1


def test_the_scheduler_holds_a_few_tasks_however_many_items(client):
    held, total = set(), []

    def note(value):
        held.add(len(client.cluster.scheduler.tasks))
        total.append(value)

    ClusterEngine(client).map(abs, range(30_000), note)
    assert sorted(total) == list(range(30_000))
    assert max(held) <= 16


def test_a_large_function_reaches_every_worker(client):
    table = np.arange(100_000)
    found = ClusterEngine(client).gather(lambda i: (table[i], get_worker().name), range(300))
    assert [value for value, _ in found] == list(range(300))
    assert {name for _, name in found} == {0, 1}


def test_gpu_tasks_go_to_gpu_workers_and_others_to_any(client):
    engine = ClusterEngine(client)

    def places(gpu):
        return set(engine.gather(lambda _: get_worker().name, range(40), gpu=gpu))

    assert places(gpu=True) == {0, 1}  # with none marked, it must not wait for ever
    client.sync(client.cluster.workers[1].set_resources, GPU=1)
    assert (places(gpu=True), places(gpu=False)) == ({1}, {0, 1})


def test_a_device_that_no_worker_has_fails_before_any_work(client, tmp_path):
    with pytest.raises(VolprocError, match="CUDA devices"):
        image = np.zeros((4, 64, 64), "u2")
        volproc.run("blebs", image, tmp_path / "a.zarr", model="starter", device="cuda:63")
    assert not (tmp_path / "a.zarr").exists()


def test_a_tasks_error_and_a_lost_scheduler_are_one_message(client):
    def refuse(_):
        raise VolprocError("plane 7 is cut short")

    engine = ClusterEngine(client)
    with pytest.raises(VolprocError, match="plane 7 is cut short"):
        engine.gather(refuse, range(5))
    client._timeout = 0.1  # of its attempt to connect again
    stop = partial(client.sync, client.cluster.scheduler.close)
    with pytest.raises(VolprocError, match="scheduler stopped"):
        engine.map(abs, range(10_000), lambda value: value or stop())


def test_a_wrong_address_is_one_message(monkeypatch):
    monkeypatch.setattr("volproc.engine.connect._CONNECT_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for address in (f"tcp://127.0.0.1:{silent.getsockname()[1]}", "nonsense://"):
            with pytest.raises(VolprocError, match="No Dask scheduler answers"):
                volproc.label(np.ones((2, 2, 2)), scheduler=address)


def test_separate_scheduler_and_workers_on_s3(bucket, tmp_path, capsys):  # noqa: F811
    image, _ = simulate_nerve(shape=(16, 128, 256), blebs_per_mvox=80, fill=0.5, seed=2).arrays()
    url, about = f"s3://{bucket.name}/nerve.ome.zarr", tmp_path / "scheduler.json"
    quiet = {"stderr": subprocess.DEVNULL, "cwd": tmp_path}
    scheduler = ("-m", "dask", "scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", about)
    worker = ("-m", "dask", "worker", *LOOPBACK, "--no-nanny", "--nthreads", 1)
    with ExitStack() as processes:
        processes.enter_context(started(*scheduler, **quiet))
        for _ in range(2):
            processes.enter_context(started(*worker, "--scheduler-file", about, **quiet))
        volproc.ingest(image, url)
        expected = volproc.run("blebs", image, model="starter", workers=2)
        wait_for(lambda: about.exists() and about.read_text().endswith("}"))
        address = json.loads(about.read_text())["address"]
        run = ["run", "blebs", url, "--model", "starter", "--block", "8", "128", "128", "--json"]
        assert main([*run, "--scheduler", address]) == 0
        assert json.loads(capsys.readouterr().out)["count"] == expected.count > 3

        shard, *others = bucket.objects.filter(Prefix="nerve.ome.zarr/labels/blebs/0/c/")
        shard.put(Body=b"\1" + shard.get()["Body"].read()[1:])
        others[0].delete()
        damaged = volproc.verify(url, scheduler=address)["damaged"]
        assert sorted(one["problem"] for one in damaged) == ["altered", "missing"]
        assert main([*run, "--scheduler", address]) == 0
    assert volproc.verify(url)["intact"]
    np.testing.assert_array_equal(volproc.open(url).results["blebs"].labels, expected.labels)


@posix
def test_own_workers_are_pinned_private_replaced_and_given_back(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    engine = OwnCluster(ClusterFile("local", cpu=Jobs(cores=1), gpu=Jobs(cores=2, gpus=1)))
    with ExitStack() as stack:
        stack.callback(engine.close)
        on_cpu, on_gpu = engine.call(about_worker), engine.call(about_worker, gpu=True)
        assert (on_cpu["CUDA_VISIBLE_DEVICES"], on_cpu["VOLPROC_IO_THREADS"]) == ("", "1")
        assert (on_gpu["CUDA_VISIBLE_DEVICES"], on_gpu["VOLPROC_IO_THREADS"]) == ("5", "2")
        workers = [psutil.Process(one["pid"]) for one in (on_cpu, on_gpu)]
        assert listening_hosts([*workers, psutil.Process()]) == {"127.0.0.1"}
        address = engine.client.scheduler.address
        with pytest.raises(OSError):
            Client(address.replace("tls://", "tcp://"), timeout=0.5, set_as_default=False)

        workers[1].kill()
        again = engine.call(about_worker, gpu=True)
        assert again["pid"] != on_gpu["pid"] and again["CUDA_VISIBLE_DEVICES"] == "5"

        monkeypatch.setattr(pool, "IDLE_S", 0.5)
        wait_for(lambda: is_gone(workers[0]) and not psutil.pid_exists(again["pid"]))
        folder = engine._pools[0].launcher.site.folder
    assert not folder.exists()


@posix
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_a_stopped_run_leaves_no_workers(tmp_path, ending, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (file := tmp_path / "local.toml").write_text('kind = "local"\n[cpu]\ncores = 1')
    store, traces = tmp_path / "a.zarr", tmp_path / "traces"
    with started_gated(store, traces, gate_at=0, cluster=str(file)) as process:
        wait_for(lambda: traced(traces))
        family = process.children(recursive=True)
        process.send_signal(getattr(signal, ending))
        process.wait()
    assert len(family) == 2
    wait_for(lambda: all(map(is_gone, family)))
    assert len(run_gated(store, traces)) == 8


def test_jobs_that_cannot_start_end_the_run_with_their_log(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    engine = OwnCluster(ClusterFile("local", gpu=Jobs(cores=2, gpus=2)))
    with (
        pytest.raises(VolprocError, match=r"(?s)keep ending.*asked for 2 GPUs"),
        ExitStack() as stack,
    ):
        stack.callback(engine.close)
        engine.call(about_worker)


def test_a_worker_retires_before_its_wall_time_and_another_goes_on(tmp_path):
    class Brief(Jobs):
        walltime_s = 20  # which leaves it a lifetime of none

    engine = OwnCluster(ClusterFile("local", cpu=Brief(cores=1)))
    with ExitStack() as stack:
        stack.callback(engine.close)
        answer = stack.enter_context(ThreadPoolExecutor()).submit(engine.call, about_worker)
        stack.callback(setattr, Brief, "walltime_s", None)
        log = wait_for(lambda: engine.client.get_events("all") and _departures(engine))
        Brief.walltime_s = None
        assert answer.result()["pid"] != os.getpid()
    assert log[0]["expected"]


def _departures(engine):
    events = (event for _, event in engine.client.get_events("all"))
    return [event for event in events if event.get("action") == "remove-worker"]


def test_a_long_stage_on_many_cores_moves_to_processes(monkeypatch):
    monkeypatch.setattr("volproc.engine.engine.MAX_THREADS", 1)
    monkeypatch.setattr(growing, "GROW_AFTER_S", 0)
    monkeypatch.setattr(growing, "_PROCESS_BYTES", 1)
    found = {}
    with start_engine(Compute(workers=2)) as engine:

        def note(pair):
            found.update([pair])
            if len(found) == 2:
                wait_for(engine._ready)

        engine.map(lambda item: (item, os.getpid()), range(50), note)
        assert sorted(found) == list(range(50))
        assert len(set(found.values())) > 1 and os.getpid() in found.values()
        large = np.zeros(2**27, "u1")
        assert engine.gather(lambda i: os.getpid() + int(large[i]), [0]) == [os.getpid()]
        on_gpu, on_any = (engine.gather(about_worker, [0], gpu=gpu)[0] for gpu in (True, False))
        assert on_gpu["pid"] == os.getpid() != on_any["pid"]
    wait_for(lambda: not any(map(psutil.pid_exists, set(found.values()) - {os.getpid()})))
