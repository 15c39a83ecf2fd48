"""Through a real Slurm. `.ci/slurm` starts one on loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
from clusters import command, is_gone, started_gated, traced, wait_for

import volproc
from volproc import VolprocError
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine
from volproc.engine.worker import gpus_in
from volproc.simulate.nerve import simulate_nerve


def slurm(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300).stdout


@pytest.fixture(scope="module", autouse=True)
def only_on_the_test_cluster():
    """Never submit to a site's real cluster."""
    if not shutil.which("scontrol") or "volproc-test" not in slurm("scontrol", "show", "config"):
        pytest.skip("the test Slurm is not running; start it with .ci/slurm")


@pytest.fixture
def cluster(tmp_path):
    """Gives a cluster file, and a function that lists the jobs made from it."""
    mark = uuid.uuid4().hex

    def write(top="", cpu=""):
        (tmp_path / "slurm.toml").write_text(
            f'kind = "slurm"\ninterface = "lo"\nshared_folder = "shared"\n{top}\n'
            f'[cpu]\ncores = 1\nmemory = "2 GB"\nwalltime = "20 min"\n{cpu}\n'
            f'directives = ["--comment={mark}"]'
        )
        return tmp_path / "slurm.toml"

    def jobs():
        lines = slurm("squeue", "--noheader", "--format=%i %k").splitlines()
        return [line.split()[0] for line in lines if mark in line]

    yield write, jobs
    slurm("scancel", *jobs())


def test_the_main_job_survives_a_job_cancelled_halfway(cluster, tmp_path):
    write, jobs = cluster
    image, _ = simulate_nerve(shape=(24, 192, 320), blebs_per_mvox=60, fill=0.5, seed=4).arrays()
    store = tmp_path / "nerve.ome.zarr"
    volproc.ingest(image, store)
    run = ("run", "blebs", store, "--model", "starter", "--block", 4, 64, 64, "--json")
    with command(*run, "--cluster", write()) as process:
        expected = volproc.run("blebs", image, model="starter", workers=1)
        labelled = store / "volproc/blebs/label/data"
        wait_for(lambda: labelled.exists() or process.poll() is not None)
        process.suspend()  # so that it cannot finish while the job is being found
        (first,) = jobs()
        slurm("scancel", first)
        wait_for(lambda: first not in jobs())
        assert not volproc.status(store)["finished"]
        process.resume()
        output, errors = process.communicate()
    assert process.returncode == 0 and "Traceback" not in errors, errors
    assert json.loads(output)["count"] == expected.count > 5
    result = volproc.open(store).results["blebs"]
    np.testing.assert_array_equal(result.labels, expected.labels)
    assert result.table.equals(expected.table)
    assert result.record["engine"]["kind"] == "slurm"
    wait_for(lambda: not jobs())
    assert not any((tmp_path / "shared").iterdir())


@pytest.mark.parametrize("name", ["slurm-cpu.toml", "slurm-gpu.toml"])
def test_the_shipped_files_run_once_they_fit_the_site(name, tmp_path):
    text = (Path(__file__).parents[1] / "pipelines" / name).read_text(encoding="utf-8")
    site = {"interface": '"lo"', "shared_folder": '"shared"', "cores": 1, "memory": '"2 GB"'}
    for key, value in (site | {"jobs": 1}).items():
        text = re.sub(rf"(?m)^(# )?{key} = .*", f"{key} = {value}", text)
    (file := tmp_path / name).write_text(text, encoding="utf-8")
    image, _ = simulate_nerve(shape=(12, 128, 192), blebs_per_mvox=100, fill=0.5, seed=4).arrays()
    result = volproc.run("blebs", image, tmp_path / "a.zarr", model="starter", cluster=file)
    assert result.count > 3
    assert result.table.equals(volproc.run("blebs", image, model="starter").table)
    with start_engine(Compute(cluster=file)) as engine:
        seen = engine.call(lambda: os.environ["CUDA_VISIBLE_DEVICES"], gpu=True)
    assert len(gpus_in(seen)) == ("gpu" in name)


def test_ctrl_c_cancels_running_and_queued_jobs(cluster, tmp_path):
    write, jobs = cluster
    file = write(top='setup = ["[ $SLURM_JOB_NAME = volproc-cpu0 ] || sleep 600"]', cpu="jobs = 2")
    traces = tmp_path / "traces"
    with started_gated(tmp_path / "a.zarr", traces, gate_at=0, cluster=str(file)) as process:
        wait_for(lambda: traced(traces) and len(jobs()) == 2)
        process.send_signal(signal.SIGINT)
        wait_for(lambda: is_gone(process))
    wait_for(lambda: not jobs())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cpu": 'queue = "nowhere"'}, "sbatch refused a job.*nowhere"),
        ({"top": 'python = "/no/such/python"'}, "(?s)keep ending.*/no/such/python"),
    ],
)
def test_jobs_that_cannot_run_give_one_message(cluster, settings, message):
    with pytest.raises(VolprocError, match=message):
        volproc.label(np.ones((2, 4, 4)), cluster=cluster[0](**settings))


def test_inside_an_allocation(tmp_path):
    np.save(tmp_path / "mask.npy", np.eye(8, dtype="u1")[None].repeat(2, 0))
    (tmp_path / "here.toml").write_text('kind = "allocation"')
    label = [sys.executable, "-m", "volproc", "label", tmp_path / "mask.npy", "--connectivity", "6"]
    label += ["-o", tmp_path / "a.zarr", "--cluster", tmp_path / "here.toml"]
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/sh\nexec "$@"\n')
    log = tmp_path / "job.log"
    slurm("sbatch", "--cpus-per-task=2", "--mem=4G", f"--output={log}", script, *label)
    wait_for(
        lambda: log.exists() and ("objects" in log.read_text() or "volproc:" in log.read_text())
    )
    assert log.read_text().count("8 objects") == 1, log.read_text()
    engine = volproc.status(tmp_path / "a.zarr")["results"]["objects"]["engine"]
    assert engine == {"kind": "allocation", "workers": 2}


def test_an_allocation_of_two_nodes_has_workers_on_both(tmp_path):
    (tmp_path / "here.toml").write_text(
        'kind = "allocation"\ninterface = "lo"\nshared_folder = "."'
    )
    program = """
import os, time
from volproc.engine.compute import Compute
from volproc.engine.engine import spans_nodes, start_engine
with start_engine(Compute(cluster="here.toml")) as engine:
    nodes, node = set(), lambda _: time.sleep(0.2) or os.environ["SLURMD_NODENAME"]
    while len(nodes) < 2:
        nodes |= set(engine.gather(node, range(4)))
    print(spans_nodes(), engine.workers, *sorted(nodes))
"""
    (tmp_path / "job.py").write_text(f"#!{sys.executable}{program}")
    job = ["--nodes=2", "--mem=2G", "--time=2", f"--chdir={tmp_path}", "--output=log"]
    slurm("sbatch", "--wait", *job, tmp_path / "job.py")
    assert (tmp_path / "log").read_text().strip() == "True 2 n1 n2"
