"""`plan`, and `run`'s refusal of what cannot fit. Times are compared in benchmarks/scale.py."""

import json
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import tifffile
from stacks import disc_model, write_stack

import volproc
from volproc import VolprocError
from volproc.cli import main
from volproc.engine import engine
from volproc.models.file import Model, ModelCard
from volproc.models.mimo import MimoUNet
from volproc.models.weights import weights_of
from volproc.recipes.parts import needs
from volproc.simulate.nerve import simulate_nerve


@pytest.fixture(scope="module")
def nerve():
    return simulate_nerve(shape=(32, 128, 192), blebs_per_mvox=60, fill=0.5, seed=5).arrays()[0]


@pytest.fixture
def tiff(nerve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tifffile.imwrite(tmp_path / "nerve.tif", nerve)
    return tmp_path / "nerve.tif"


def listing(folder):
    return {path: path.is_file() and path.stat().st_mtime_ns for path in folder.rglob("*")}


def enlarge(store, shape):
    """Make a store's image claim a shape. The shards that it lacks read as zeros."""
    shutil.rmtree(store / "volproc")
    array = json.loads((store / "0/zarr.json").read_text())
    (store / "0/zarr.json").write_text(json.dumps(array | {"shape": shape}))


def test_a_plan_writes_nothing_and_agrees_with_the_run(tiff, tmp_path, capsys):
    before = listing(tmp_path)
    options = ["blebs", str(tiff), "--model", "starter", "--block", "8", "64", "64"]
    assert main(["plan", *options, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert listing(tmp_path) == before
    assert plan["fits"] and plan["seconds"] > 0
    assert main(["run", *options]) == 0
    results = volproc.status(plan["store"])["results"]
    ran = results["image"]["stages"] | results["blebs"]["stages"]
    for stage in ("ingest", "predict", "label"):
        assert plan["stages"][stage]["blocks"] == ran[stage]["blocks"]
    stored = sum(
        path.stat().st_size for path in listing(tmp_path / "nerve.ome.zarr") if path.is_file()
    )
    assert plan["disk_bytes"] == pytest.approx(stored, rel=0.25)
    assert main(["plan", *options]) == 0
    assert "a result 'blebs', finished" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_runs_peak_memory_is_near_the_plans(nerve, tmp_path, monkeypatch):
    monkeypatch.setattr("volproc.api.plan._BUDGET_S", 0)
    store = tmp_path / "a.zarr"
    volproc.ingest(np.pad(nerve, [(0, 0), (0, 896), (0, 832)]), store)
    options = {"model": "starter", "block": (32, 1024, 1024), "workers": 1}
    code = f"import volproc; volproc.run('blebs', {str(store)!r}, **{options!r})\n"
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    peak_bytes = 1024 * int(subprocess.check_output([sys.executable, "-c", code]))
    planned = volproc.plan("blebs", store, **options)["worker_memory_bytes"]
    assert 0.5 * planned < peak_bytes < 1.15 * planned


def test_ten_teravoxels_are_planned_from_a_sample(tiff, tmp_path, monkeypatch):
    monkeypatch.setattr("volproc.api.plan._BUDGET_S", 0)
    store = tmp_path / "huge.zarr"
    volproc.ingest(tiff, store, block=(16, 128, 128))
    enlarge(store, [10_000, 25_000, 40_000])
    plan = volproc.plan("blebs", store, model="starter", workers=2)
    assert plan["voxels"] == 10**13 and plan["sampled_voxels"] <= 2**24
    assert plan["stages"]["predict"]["blocks"] > 10**5 and plan["worker_memory_bytes"] < 1.5e9

    options = {"model": "starter", "block": (4096, 8192, 8192)}
    before = listing(tmp_path)
    plan = volproc.plan("blebs", store, **options)
    assert not plan["fits"] and "smaller --block" in plan["problems"][0]
    with pytest.raises(VolprocError, match="TB of memory"):
        volproc.run("blebs", store, **options)
    with pytest.raises(VolprocError, match="larger --block"):
        volproc.label(store, block=(2, 2, 2))
    assert listing(tmp_path) == before


def test_a_disk_is_too_small_only_if_the_compressed_image_does_not_fit(tiff, tmp_path, monkeypatch):
    monkeypatch.setattr(needs, "free_bytes", lambda _: tiff.stat().st_size // 4)
    with pytest.raises(VolprocError, match=r"needs about .* free"):
        volproc.label(tiff, threshold=1e9)
    assert list(tmp_path.iterdir()) == [tiff]
    tifffile.imwrite(tmp_path / "blank.tif", np.ones_like(tifffile.imread(tiff)))
    assert volproc.label(tmp_path / "blank.tif").count == 1


def test_fewer_workers_fit_where_many_do_not(nerve, tmp_path, monkeypatch):
    stored = volproc.ingest(nerve, tmp_path / "a.zarr")
    monkeypatch.setattr(engine, "memory_bytes", lambda: needs._PROCESS_BYTES + 2**21)
    with pytest.raises(VolprocError, match="fewer --workers"):
        volproc.label(stored, block=(8, 128, 192), workers=4)
    assert volproc.label(stored, block=(8, 128, 192), workers=1).count == 1


def test_a_mistake_is_refused_as_run_refuses_it(tiff):
    with pytest.raises(VolprocError, match="Unknown channel"):
        volproc.plan("blebs", tiff, model="starter", channel="green")
    with pytest.raises(VolprocError, match="needs the voxel size"):
        volproc.plan("nerve-profile", tiff)


def cell_model():
    layers = {"planes_in": 2, "planes_out": 2, "width": 1, "depth": 1}
    weights = {name: 0 * values for name, values in weights_of(MimoUNet(**layers)).items()}
    sizes = {"smallest_cell_px": 40, "mean_cell_px": 100}
    return Model(ModelCard("timelapse", layers, postprocessing=sizes), weights)


def test_the_other_recipes_and_collections(tiff, tmp_path):
    for number in range(5):
        write_stack(tmp_path / f"tree/m1/section{number}/stack.tif", [(2, 24, 24)])
    discs = disc_model(tmp_path / "discs.safetensors")
    (tmp_path / "many.toml").write_text('kind = "local"\n[cpu]\ncores = 40\nmemory = "80 GB"')
    before = listing(tmp_path)
    plans = [
        volproc.plan("nerve-profile", tiff, voxel_size_um=(2, 1, 1), cluster="many.toml"),
        volproc.plan("best-focus", "tree", "study", model=discs),
        volproc.plan("timelapse", np.ones((8, 40, 40), "u1"), model=cell_model(), axes="TYX"),
        volproc.plan("blebs", "tree", "out", model="starter", channel=0),
    ]
    assert listing(tmp_path) == before
    for plan in plans:
        assert plan["fits"] and plan["seconds"] > 0 and plan["disk_bytes"] > 0, plan
    assert (plans[0]["workers"], plans[1]["sources"], plans[3]["voxels"]) == (40, 5, 25 * 64 * 64)
