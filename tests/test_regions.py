"""--region and --mask, against masks applied to the whole volume with NumPy."""

import json
import pickle

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from marking import rectangle, save_zip
from references import random_blobs, scipy_labels

import volproc
from volproc.cli import main
from volproc.errors import VolprocError
from volproc.grid import BlockGrid
from volproc.io.regions import open_regions
from volproc.io.sources import open_image
from volproc.simulate.nerve import simulate_nerve

SHAPE = (12, 40, 60)
shapes = st.tuples(st.integers(1, 9), st.integers(1, 70), st.integers(1, 70))


def regions_of(shape=SHAPE, **options):
    return open_regions(open_image(np.zeros(shape, np.uint8), axes="ZYX"), **options)


def whole(regions):
    return regions.read(BlockGrid(regions.shape, regions.shape).box(0))[0]


@settings(max_examples=40)
@given(shapes, shapes, st.integers(0, 99))
def test_a_mask_of_any_resolution_is_stretched_over_the_volume(shape, mask_shape, seed):
    mask = np.zeros(mask_shape, np.uint32)
    mask[:, : mask_shape[1] // 2 + 1] = np.random.default_rng(seed).choice([7, 4_000_000_000], 1)
    mask[mask_shape[0] // 2 :, :, mask_shape[2] // 2 + 1 :] = 3
    picks = [(2 * np.arange(n) + 1) * m // (2 * n) for n, m in zip(shape, mask_shape, strict=True)]
    expected = mask[np.ix_(*picks)]
    regions = pickle.loads(pickle.dumps(regions_of(shape, mask=open_image(mask, axes="ZYX"))))
    for box in BlockGrid((1, *shape), (1, 4, 23, 31)):
        part = expected[box.slices[1:]]
        assert np.array_equal(regions.read(box)[0], part)
        assert regions.touches(box) or not part.any()
        labels, counts = np.unique(part[part > 0], return_counts=True)
        assert regions.voxels_by_label(box) == dict(zip(labels, counts, strict=True))


@pytest.mark.parametrize("box", ["2:9, 5:30,:-10", np.s_[2:9, 5:30, :50]])
def test_a_box_limits_the_labels(box):
    image, inside = random_blobs(SHAPE, 1, sigma=1), np.zeros(SHAPE, bool)
    inside[2:9, 5:30, :50] = True
    result = volproc.label(image, region=box, block=(5, 16, 32))
    assert np.array_equal(result.labels, scipy_labels((image > 0) & inside, 26))
    assert result.summary["regions"][0]["region_voxels"] == inside.sum()
    assert "density_per_mm3" not in result.summary["regions"][0]


def test_counts_volumes_and_densities_by_label(tmp_path, capsys):
    image, atlas = np.zeros(SHAPE, np.uint8), np.zeros((3, 4, 6), np.uint16)
    atlas[:, :, :2], atlas[:, :2, 2:], atlas[0, 3, 5] = 5, 900, 12
    for y, x in [(3, 3), (13, 3), (33, 13), (3, 43), (33, 33)]:
        image[4:6, y : y + 2, x : x + 2] = 1
    tifffile.imwrite(tmp_path / "image.tif", image)
    tifffile.imwrite(tmp_path / "atlas.tif", atlas, photometric="minisblack")
    words = [
        "label",
        tmp_path / "image.tif",
        "-o",
        tmp_path / "s",
        "--mask",
        tmp_path / "atlas.tif",
    ]
    assert main([*map(str, words), "--voxel-size", "2", "1", "1", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    table = volproc.open(tmp_path / "s").results["objects"].read_table("objects_regions")
    assert table.to_dict("records") == summary["regions"]
    assert table["mask_label"].tolist() == [5, 12, 900]
    assert table["count"].tolist() == [3, 0, 1]
    assert table["object_volume_um3"].tolist() == [48, 0, 16]
    assert table["volume_mm3"].tolist() == pytest.approx([19200e-9, 800e-9, 19200e-9])
    assert table["density_per_mm3"].tolist() == pytest.approx([3 / 19200e-9, 0, 1 / 19200e-9])


def test_outlines_reach_to_the_nearest_outlined_plane(tmp_path):
    rois = [rectangle(0, 0, 10, position=2, name="<b>=1"), rectangle(20, 30, 15, position=9)]
    path = str(save_zip(tmp_path / "parts.ZIP", rois))
    expected = np.zeros(SHAPE, np.uint8)
    expected[:5, :10, :10], expected[5:, 20:35, 30:45] = 1, 2
    assert np.array_equal(whole(regions_of(mask=path)), expected)
    assert np.array_equal(whole(regions_of(region=path)), expected > 0)
    assert np.array_equal(whole(regions_of(region=f"outside:{path}")), expected == 0)
    expected[:, :, 40:] = 0
    assert np.array_equal(whole(regions_of(region=":,:40", mask=path)), expected)
    rows = volproc.label(np.ones(SHAPE, np.uint8), mask=path).summary["regions"]
    assert (rows[0]["name"], rows[0]["count"], rows[0]["region_voxels"]) == ("<b>=1", 1, 500)


def test_one_outline_holds_for_every_plane(tmp_path):
    rectangle(5, 5, 20, position=7).tofile(tmp_path / "nerve.roi")
    assert whole(regions_of(region=tmp_path / "nerve.roi")).sum(axis=(1, 2)).tolist() == [400] * 12


def test_nothing_is_computed_outside():
    nerve = simulate_nerve(shape=(16, 96, 1024), solid=True, blebs_per_mvox=40, seed=2).image
    full, half = (
        volproc.run("blebs", nerve, model="starter", exact=True, region=region)
        for region in (None, ":,:,:500")
    )
    assert (full.summary["screened_share"], half.summary["screened_share"]) == (0, 0.5)
    columns = ["voxels", "z", "y", "x"]
    kept = [r.table[r.table["x_max"] < 499][columns].to_numpy() for r in (full, half)]
    assert len(kept[0]) > 3 and np.array_equal(*kept)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": "0:5,50:60,:"}, "leaves nothing"),
        ({"region": "0:5"}, "A box is"),
        ({"region": "1,2,3"}, "Z0:Z1"),
        ({"region": "eye.roi"}, "no file of outlines"),
        ({"mask": np.zeros(SHAPE, np.uint8)}, "leaves nothing"),
        ({"mask": np.full(SHAPE, 0.5)}, "fractional"),
        ({"mask": open_image(np.ones((6, 9, 9), "u1"), voxel_size_um=(2, 2, 2))}, "whole image"),
    ],
)
def test_a_bad_region_is_refused_before_any_work(options, message, tmp_path):
    with pytest.raises(VolprocError, match=message):
        volproc.label(np.ones(SHAPE), tmp_path / "s", voxel_size_um=(1, 1, 1), **options)
    assert not (tmp_path / "s").exists()
