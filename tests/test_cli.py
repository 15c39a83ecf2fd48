import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr
from references import random_blobs, scipy_labels

from volproc.cli import COMMANDS, main
from volproc.models.file import STARTER_PATH

MASK = random_blobs((6, 40, 50), 5, share=0.1) > 0


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("mask.tif", MASK.astype(np.uint8), imagej=True, metadata={"axes": "ZYX"})
    return tmp_path


def volproc(command, capsys):
    status = main([*command.split(), "--json"])
    return status, json.loads(capsys.readouterr().out)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_light_commands_do_not_import_torch(here):
    script = (
        "import sys; from volproc.cli import main\n"
        "for c in ('info mask.tif', 'ingest mask.tif s.zarr', 'label s.zarr', 'status s.zarr'):\n"
        "    assert main(c.split()) == 0\n"
        "assert not {'torch', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run blebs nowhere -o out --model starter", "nowhere does not exist"),
        ("run blebs mask.tif -o out", "--model starter"),
        ("run blebs mask.tif -o out --model starter --channel 2", "Unknown channel '2'"),
        ("run blebs mask.tif -o out --model starter --set min_voxel=3", "mean 'min_voxels'"),
        ("run blebs mask.tif -o out --model starter --set threshold=2", "threshold cannot be"),
        ("run blebs mask.tif -o out --model starter --set min_planes", "KEY=VALUE"),
        ("run blebs mask.tif -o out --model starter --set min_planes=7", "has 6 planes"),
        ("run blebs mask.tif -o out --model starter --device cuda:99", "CUDA"),
        ("run blebs mask.tif -o out --model cut.safetensors", "damaged"),
        ("run blebs mask.tif -o out --model flipped.safetensors", "checksum"),
        ("run blebs mask.tif -o out --model mask.tif", "not a volproc model"),
        ("run timelapse mask.tif -o out --model starter", "is a blebs model"),
        ("run bleb mask.tif -o out", "mean 'blebs'"),
        ("label mask.tif -o out --block 0 1 1", "--block"),
        ("label mask.tif -o out --workers 0", "--workers"),
        ("label mask.tif -o out --threshold nan", "threshold cannot be"),
        ("label mask.tif -o out --name ../up", "cannot name a result"),
        ("label mask.tif -o mask.tif", "is a file"),
        ("label mask.tif -o . --overwrite", "did not write"),
        ("train blebs mask.tif --ouptut=model", "mean '--output'"),
        ("label mask.tif -o out --voxel_size 1 1 1", "mean '--voxel-size'"),
        ("lable mask.tif", "mean 'label'"),
    ],
)
def test_a_mistake_gives_one_message_before_any_work(here, capsys, command, cause):
    weights = bytearray(STARTER_PATH.read_bytes())
    (here / "cut.safetensors").write_bytes(weights[:-100])
    weights[-50] ^= 1
    (here / "flipped.safetensors").write_bytes(weights)
    before = set(here.iterdir())
    assert main(command.split()) == 1
    out, error = capsys.readouterr()
    assert cause in error
    assert (out, error.count("\n")) == ("", 1)
    assert set(here.iterdir()) == before


def test_results_written_apart_leave_the_source_alone(here, capsys):
    volproc("ingest mask.tif source.zarr", capsys)
    before = files_of(here / "source.zarr")
    status, reply = volproc("label source.zarr -o apart.zarr --block 3 16 16", capsys)
    assert (status, reply["count"]) == (0, scipy_labels(MASK).max())
    assert files_of(here / "source.zarr") == before
    assert not (here / "apart.zarr/0").exists()
    labels = zarr.open_group("apart.zarr/labels/objects", mode="r")
    link = labels.attrs["ome"]["image-label"]["source"]["image"]
    assert (here / "apart.zarr/labels/objects" / link).resolve() == here / "source.zarr"
    assert np.array_equal(labels["0"], scipy_labels(MASK))


def test_a_different_result_is_replaced_only_when_asked(here, capsys):
    volproc("label mask.tif -o s.zarr", capsys)
    before = files_of(here / "s.zarr")
    assert volproc("label mask.tif -o s.zarr", capsys)[0] == 0
    status, reply = volproc("label s.zarr --connectivity 6", capsys)
    assert status == 1
    assert "connectivity" in reply["error"]
    assert files_of(here / "s.zarr") == before
    assert volproc("label s.zarr --threshold 1 --overwrite", capsys)[1]["count"] == 0
    assert not zarr.open_array("s.zarr/labels/objects/0")[:].any()


def test_another_programs_labels_are_not_replaced(here, capsys):
    volproc("ingest mask.tif s.zarr", capsys)
    zarr.create_group("s.zarr/labels/objects").create_array("0", data=np.ones(3))
    assert "another program" in volproc("label s.zarr", capsys)[1]["error"]
    assert zarr.open_array("s.zarr/labels/objects/0")[:].all()


def test_an_inverted_palette_mask_needs_a_decision(here, capsys):
    palette = np.zeros((3, 256), np.uint16)
    palette[:, 0] = 65535
    tifffile.imwrite(
        "inverted.tif", (~MASK).astype(np.uint8), photometric="palette", colormap=palette
    )
    assert "invert=true" in volproc("label inverted.tif -o s.zarr", capsys)[1]["error"]
    reply = volproc("label inverted.tif -o s.zarr --set invert=true", capsys)[1]
    assert reply["count"] == scipy_labels(MASK).max()


def test_the_demo_scores_itself(here, capsys):
    status, reply = volproc("demo", capsys)
    assert status == 0
    assert reply["true_count"] > 30
    assert reply["f1"] > 0.85
    assert "starter" in (here / reply["report"]).read_text(encoding="utf-8")


def test_the_real_axons_run_end_to_end(real_data, here, capsys):
    (here / "axons").mkdir()
    for plane in sorted((real_data / "lightsheet-axons").iterdir())[:40]:
        (here / "axons" / plane.name).write_bytes(plane.read_bytes())
    status, reply = volproc("run blebs axons -o axons.ome.zarr --model starter", capsys)
    assert (status, reply["starter"]) == (0, True)
    labels = zarr.open_array("axons.ome.zarr/labels/blebs/0")
    assert (labels.shape, labels[:].max()) == ((40, 303, 303), reply["count"])
