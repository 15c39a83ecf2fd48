import csv
import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from format_files import cut, noise, write_stack
from scipy import ndimage

import volproc
from volproc import VolprocError
from volproc.cli import main
from volproc.io import tiff_file
from volproc.io.rois import read_outlines

VALUES = noise(2, 2, 5, 70, 30)
VALUES[:, 1, 1:3, 10:68, 4:9] += 900
VALUES[1, 1, 4, :2, :2] += 900
LABELS = ndimage.label(VALUES[:, 1] > 500, np.pad(np.ones((1, 3, 3, 3)), [(1, 1), *[(0, 0)] * 3]))[
    0
]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    store = tmp_path_factory.mktemp("export") / "a.ome.zarr"
    options = {"axes": "TCZYX", "voxel_size_um": (2, 0.5, 0.25), "channel": 1, "threshold": 500}
    return volproc.label(VALUES, store, **options)


def command(capsys, *arguments):
    status = main([*map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_csv_has_the_table(result, tmp_path):
    assert volproc.export(result, tmp_path / "new/a.csv")["rows"] == 3
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "new/a.csv"), result.table, check_dtype=False
    )
    volproc.export(result, tmp_path / "b.csv", name="objects_rejected")
    assert list(pd.read_csv(tmp_path / "b.csv")) == list(result.rejected)


def test_only_a_different_file_needs_overwrite(result, tmp_path):
    for name in ("a.csv", "a.tif", "a.zip") * 2:
        volproc.export(result, tmp_path / name)
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(VolprocError, match="--overwrite"):
        volproc.export(result, tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "mine" and len(list(tmp_path.iterdir())) == 3
    volproc.export(result, tmp_path / "a.csv", overwrite=True)
    assert len(pd.read_csv(tmp_path / "a.csv")) == 3


@pytest.mark.parametrize("slab_bytes", [100, 9000, 2**27])
def test_tiff_is_calibrated_labels(result, tmp_path, monkeypatch, slab_bytes):
    monkeypatch.setattr(tiff_file, "_SLAB_BYTES", slab_bytes)
    volproc.export(result, tmp_path / "a.ome.tif")
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as tiff:
        np.testing.assert_array_equal(tiff.asarray(), LABELS)
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
    assert [pixels[f"PhysicalSize{axis}"] for axis in "ZYX"] == [2, 0.5, 0.25]


@pytest.mark.parametrize("box", [["1:4,3:,:7"], ["1:4", "3:", ":7"]])
def test_tiff_of_a_region_with_the_image(result, tmp_path, capsys, box):
    options = ("--format", "tiff", "--with-image", "--region", *box)
    status, done = command(capsys, "export", result.store.location, tmp_path / "a.tif", *options)
    assert (status, done["channels"]) == (0, ["channel 0", "channel 1", "objects"])
    expected = np.concatenate([VALUES, LABELS[:, None]], axis=1)[..., 1:4, 3:, :7]
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), expected)


def test_tiff_keeps_more_ids_than_sixteen_bits_hold(tmp_path):
    mask = np.zeros((520, 520), np.uint8)
    mask[::2, ::2] = 1
    volproc.export(volproc.label(mask), tmp_path / "a.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), ndimage.label(mask)[0])


def test_tiff_of_a_store_without_results_is_its_image(tmp_path):
    volproc.ingest(VALUES[0, 0], tmp_path / "a.zarr")
    volproc.export(tmp_path / "a.zarr", tmp_path / "a.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), VALUES[0, 0])


def test_outlines_read_back_to_the_same_pixels(result, tmp_path):
    assert volproc.export(result, tmp_path / "a.zip")["outlines"] == 5
    outlines = read_outlines(tmp_path / "a.zip", shape=LABELS.shape)
    for plane, expected in enumerate(LABELS.reshape(-1, 70, 30)):
        np.testing.assert_array_equal(outlines.labels(plane) > 0, expected > 0)


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("a.xyz", {}, "--format"),
        ("a.csv", {"format": "cvs"}, "Did you mean 'csv'"),
        ("a.csv", {"name": "object"}, "Did you mean 'objects'"),
        ("a.csv", {"with_image": True}, "tiff alone"),
        ("a.tif", {"region": np.s_[9:, :, :]}, "no voxels"),
        (".", {"format": "csv"}, "in the way"),
    ],
)
def test_mistakes_write_nothing(result, tmp_path, output, options, message):
    with pytest.raises(VolprocError, match=message):
        volproc.export(result, tmp_path / output, **options)
    assert not list(tmp_path.iterdir())


def test_a_collection_survives_one_bad_file(tmp_path, capsys):
    tree, out = tmp_path / "in", tmp_path / "out"
    for name in ("=1+1", "b/nerve 2", "b/nerve 10", "bad"):
        calibrated = {"imagej": True, "metadata": {"unit": "um", "spacing": 2, "axes": "ZYX"}}
        write_stack(tree / f"{name}.tif", VALUES[1, 1], **(calibrated if "2" in name else {}))
    cut(tree / "bad.tif", 0.5)
    status, found = command(capsys, "info", tree)
    assert status == 1 and [m["name"] for m in found["members"] if "error" in m] == ["bad"]
    status, done = command(capsys, "label", tree, "-o", out, "--threshold", 500)
    assert (status, done["count"], list(done["failed"])) == (1, 6, ["bad"])
    volproc.ingest(VALUES[0, 0], out / "no result.zarr")
    status, done = command(capsys, "export", out, tmp_path / "all.csv", "--format", "csv")
    assert (status, list(done["failed"])) == (1, ["no result"])
    with (tmp_path / "all.csv").open() as file:
        rows = list(csv.DictReader(file))[::2]
    assert [row["source"] for row in rows] == ["'=1+1", "b/nerve 2", "b/nerve 10"]
    assert [row["volume_um3"] for row in rows] == ["", "1160", ""]
    volproc.export(out, tmp_path / "tiffs", format="tiff", name="objects")
    assert tifffile.imread(tmp_path / "tiffs/b/nerve 10.ome.tif").max() == 2


def test_info_describes_a_store_and_lists_series(result, real_data, capsys):
    _, found = command(capsys, "info", result.store.location)
    assert (found["axes"], found["shape"]) == ("TCZYX", list(VALUES.shape))
    assert found["results"]["objects"]["count"] == 3
    main(["info", str(result.store.location)])
    assert "z 2 µm, y 0.5 µm, x 0.25 µm" in capsys.readouterr().out
    scenes = real_data / "formats/zeiss-czi/xyz__multiple_images.czi"
    assert [series["name"] for series in volproc.info(scenes)["series"]] == ["scene 0", "scene 1"]
    assert volproc.info(scenes, series=1)["shape"] == [2, 251, 251]
