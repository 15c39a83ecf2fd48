"""`status` and `verify`, and repair by repeating a command."""

import json
import os
import shutil

import numpy as np
import pytest
import tifffile
from fault_trials import contents
from references import random_blobs

import volproc
from volproc.cli import main

MASK = (random_blobs((16, 64, 64), seed=0, share=0.15) > 0).astype("u1")


def label(source, store):
    return volproc.label(source, store, block=(8, 32, 32))


@pytest.fixture
def made(tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", MASK)
    label(tmp_path / "mask.tif", tmp_path / "a.ome.zarr")
    return tmp_path / "mask.tif", tmp_path / "a.ome.zarr"


def reply(capsys, *arguments):
    status = main([*map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def dates(store):
    return {name: (store / name).stat().st_mtime_ns for name in contents(store) if "/c/" in name}


def rot(path):
    """Change a bit, as a disk does: the size and the date stay."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMS = {"missing": os.remove, "truncated": lambda path: os.truncate(path, 9), "altered": rot}


@pytest.mark.parametrize("problem", HARMS)
@pytest.mark.parametrize(
    "file", ["labels/objects/0/c/1/0/1", "0/c/0/0/0", "tables/objects/table.parquet"]
)
def test_damage_is_found_and_only_it_is_repaired(made, capsys, file, problem):
    source, store = made
    whole, written = contents(store), dates(store)
    HARMS[problem](store / file)
    for _ in range(2):
        status, found = reply(capsys, "verify", store)
        assert status == 1
        assert [(one["file"], one["problem"]) for one in found["damaged"]] == [(file, problem)]
    assert not volproc.status(store)["finished"]
    label(source, store)
    assert reply(capsys, "verify", store)[0] == 0 and volproc.status(store)["finished"]
    assert contents(store) == whole
    assert {name for name, _ in dates(store).items() - written.items()} <= {file}


def test_lost_records_are_found_and_made_again(made):
    source, store = made
    shutil.rmtree(store / "volproc/objects/write/records")
    assert volproc.verify(store)["damaged"][0]["file"] == "volproc/objects/write"
    label(source, store)
    assert volproc.verify(store)["intact"]


def test_a_copied_and_moved_store_is_whole_and_needs_no_work(made, tmp_path):
    copy = tmp_path / "else where" / "b.zarr"
    shutil.copytree(made[1], copy, copy_function=shutil.copyfile)  # with new dates
    shutil.rmtree(made[1])
    written = dates(copy)
    assert volproc.verify(copy)["intact"] and volproc.status(copy)["finished"]
    assert label(copy, None).count > 0
    assert dates(copy) == written


def test_status_gives_the_stages_and_the_provenance(made, capsys):
    status, found = reply(capsys, "status", made[1])
    result = found["results"]["objects"]
    assert (status, found["finished"], list(found["results"])) == (0, True, ["image", "objects"])
    assert result["stages"]["label"]["done"] == result["stages"]["label"]["blocks"] == 8
    assert result["identity"]["parameters"]["connectivity"] == 26
    assert result["versions"]["numpy"] == np.__version__
    assert main(["status", str(made[1])]) == 0
    assert "8 of 8 blocks" in capsys.readouterr().out


def test_a_collection_is_looked_at_store_by_store(tmp_path, capsys):
    for name in ("left/n1", "right/n2"):
        (tmp_path / "raw" / name).parent.mkdir(parents=True)
        tifffile.imwrite(tmp_path / "raw" / f"{name}.tif", MASK)
    label(tmp_path / "raw", tmp_path / "out")
    assert volproc.status(tmp_path / "out")["finished"]
    (tmp_path / "out/right/n2.ome.zarr/labels/objects/0/c/0/0/0").unlink()
    status, found = reply(capsys, "verify", tmp_path / "out")
    assert status == 1
    assert {n: s["intact"] for n, s in found["stores"].items()} == {
        "left/n1": True,
        "right/n2": False,
    }
    assert main(["status", str(tmp_path / "out")]) == 0
    assert "1 of 2 stores finished" in capsys.readouterr().out
    for verb in ("status", "verify"):
        assert "no store" in reply(capsys, verb, tmp_path / "raw")[1]["error"]


def test_another_programs_image_is_decoded(tmp_path):
    import ngff_zarr

    store = tmp_path / "theirs.ome.zarr"
    image = ngff_zarr.to_ngff_image(MASK, dims="zyx")
    ngff_zarr.to_ngff_zarr(store, ngff_zarr.to_multiscales(image, [], chunks=16), version="0.5")
    volproc.label(store)
    assert volproc.verify(store)["intact"]
    os.truncate(next(store.glob("scale0/*/c/0/1/1")), 5)
    assert volproc.verify(store)["damaged"][0]["result"] == "image"
