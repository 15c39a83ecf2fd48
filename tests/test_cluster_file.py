"""Cluster files, and the job scripts that they make."""

import shlex
from pathlib import Path

import numpy as np
import pytest

import volproc
from volproc import VolprocError
from volproc.engine import launchers
from volproc.engine.cluster_file import read_cluster_file
from volproc.engine.engine import spans_nodes
from volproc.engine.launchers import BatchLauncher, Site, allocated_nodes

PIPELINES = Path(__file__).parents[1] / "pipelines"
CPU = '[cpu]\ncores = 4\nmemory = "8 GB"\nwalltime = "2 h"\n'
GPU = CPU.replace("cpu", "gpu") + 'gpus = 2\nqueue = "big"\n'


@pytest.fixture
def read(tmp_path):
    def write_and_read(text):
        (tmp_path / "cluster.toml").write_text(text)
        return read_cluster_file(tmp_path / "cluster.toml")

    return write_and_read


def launcher(file, folder):
    return BatchLauncher(Site(file, "tls://127.0.0.1:1", folder), file.gpu or file.cpu)


@pytest.mark.parametrize("name", ["slurm-cpu", "slurm-gpu"])
def test_the_shipped_files_make_job_scripts(name, tmp_path):
    script = launcher(read_cluster_file(PIPELINES / f"{name}.toml"), tmp_path).job("a").job_script()
    assert "#SBATCH -t 02:00:00" in script and "--lifetime 6900" in script
    assert ("#SBATCH --gres=gpu:1" in script) == (name == "slurm-gpu")


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        (
            "slurm",
            ["-p big", "-A lab", "--cpus-per-task=4", "--mem=8G", "-t 02:00:00", "--gres=gpu:2"],
        ),
        (
            "pbs",
            ["-q big", "-A lab", "-l select=1:ncpus=4:mem=8192MB:ngpus=2", "-l walltime=02:00:00"],
        ),
        ("sge", ["-q big", "-P lab", "-pe smp 4", "-l h_rt=02:00:00", "-l gpu=2", "-V"]),
        ("lsf", ["-q big", '-P "lab"', "-n 4", "-W 02:00", '-gpu "num=2"']),
    ],
)
def test_one_file_serves_each_batch_system(read, tmp_path, kind, lines):
    top = f'kind = "{kind}"\naccount = "lab"\npython = "/my envs/a;b/python"\n'
    top += 'setup = ["module load x"]\n'
    *head, setup, program = launcher(read(top + GPU), tmp_path).job("a").job_script().splitlines()
    assert set(lines) <= {line.partition(" ")[2] for line in head}
    assert setup == "module load x"
    assert shlex.split(program)[:3] == [
        str(Path("/my envs/a;b/python")),
        "-m",
        "volproc.engine.worker",
    ]


def test_a_users_own_gpu_request_replaces_ours(read, tmp_path):
    file = read(f'kind = "slurm"\n{GPU}directives = ["#SBATCH --gres=gpu:h100:2"]')
    script = launcher(file, tmp_path).job("a").job_script()
    assert [line for line in script.splitlines() if "gres" in line] == ["#SBATCH --gres=gpu:h100:2"]


@pytest.mark.parametrize(
    ("kind", "listing"),
    [
        ("pbs", "Job id  Name  User\n------\n41.server  volproc  me  0 Q big\n"),
        ("sge", "job-ID  prior  name\n-----\n     41 0.5 volproc me qw 42\n"),
        ("lsf", "JOBID USER STAT\n41 me PEND big\n"),
    ],
)
def test_jobs_are_found_in_each_systems_listing(read, tmp_path, monkeypatch, kind, listing):
    jobs = launcher(read(f'kind = "{kind}"\n{CPU}'), tmp_path)
    jobs._ids = {"queued": "41", "ended": "42"}
    monkeypatch.setattr(launchers, "_output_of", lambda _: listing)
    assert jobs.alive() == {"queued"}
    monkeypatch.setattr(launchers, "_output_of", lambda _: None)
    assert jobs.alive() == {"queued", "ended"}


def test_other_spellings_mean_the_same(read):
    typed = 'Kind = "SLURM"\n[CPU]\nCores = "4"\nmemory = "8192m"\nwalltime = 02:00:00\n'
    one, other = (read(text) for text in (f'kind = "slurm"\n{CPU}', typed))
    assert other.kind == "slurm"
    for key in ("cores", "memory_bytes", "walltime_s"):
        assert getattr(one.cpu, key) == getattr(other.cpu, key)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'kind = "slrum"\n{CPU}', "Did you mean 'slurm'"),
        (CPU, "'kind' is needed"),
        ('kind = "slurm"', r"under \[cpu\]"),
        ('kind = "slurm"\ncores = 4', r"cores.*under \[cpu\]"),
        (f'kind = "slurm"\n{CPU}account = "lab"', "account.*above"),
        ('kind = "slurm"\n[cpu]\ncores = 4', "must also set memory, walltime"),
        (f'kind = "slurm"\n{CPU}job = 3', "Did you mean 'jobs'"),
        (f'kind = "slurm"\n{CPU}jobs = 0', "jobs cannot be 0"),
        (f'kind = "slurm"\n{CPU}gpus = 1', r"under \[gpu\]"),
        (f'kind = "slurm"\n{CPU.replace("2 h", "10:00")}', "walltime cannot be '10:00'"),
        ('kind = "slurm"\n' + CPU.replace('"8 GB"', "8"), "memory under .* has no unit"),
        (f'kind = "slurm"\n{CPU}queue = "a\\nrm -r b"', "queue cannot be"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(VolprocError, match=rf"In .*cluster\.toml: .*{message}"):
        read(text)


def test_what_cannot_work_is_refused_before_any_job(read, tmp_path, monkeypatch):
    options = {"output": tmp_path / "a.zarr", "cluster": tmp_path / "cluster.toml"}

    def run(**more):
        volproc.run("blebs", np.ones((2, 8, 8)), model="starter", **options, **more)

    read('kind = "local"')
    with pytest.raises(VolprocError, match="no job of this cluster has a GPU"):
        run(device="cuda")
    read('kind = "local"\n[cpu]\ncores = 4\nmemory = "400 MB"')
    with pytest.raises(VolprocError, match="a worker has 105 MB"):
        run()
    read(f'kind = "lsf"\nshared_folder = "a b"\n{CPU}')
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(VolprocError, match="needs the command bsub"):
        run()
    for name in ("bsub", "bsub.exe"):
        (tmp_path / name).touch(0o700)
    with pytest.raises(VolprocError, match="Set shared_folder"):
        run()
    assert not options["output"].exists()


def test_a_laptop_can_plan_for_a_cluster_whatever_its_folders_are_called(read, tmp_path):
    read(f'kind = "slurm"\nshared_folder = "a b"\n{CPU}')
    volproc.ingest(np.ones((2, 8, 8), np.uint8), tmp_path / "a.zarr")
    plan = volproc.plan("objects", tmp_path / "a.zarr", cluster=tmp_path / "cluster.toml")
    assert plan["workers"] == 4


def test_each_node_of_an_allocation_gets_its_own_share(monkeypatch):
    monkeypatch.setattr(launchers, "require_command", lambda *_: None)
    given = {
        "JOB_NUM_NODES": 3,
        "JOB_CPUS_PER_NODE": "32(x2),8",
        "GPUS_ON_NODE": 2,
        "MEM_PER_CPU": 1024,
    }
    for name, value in given.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert spans_nodes()
    nodes = allocated_nodes()
    assert [(jobs.cores, jobs.gpus, jobs.memory_bytes >> 30) for jobs, _ in nodes] == [
        (32, 2, 32),
        (32, 2, 32),
        (8, 2, 8),
    ]
    assert {"--relative=2", "--cpus-per-task=8"} <= set(nodes[2][1])
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")  # each of them would start a cluster
    assert not spans_nodes()
