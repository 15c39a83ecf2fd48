import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from references import (
    assert_same_table,
    opened,
    random_blobs,
    ruled_labels,
    scipy_labels,
    scipy_table,
)

import volproc
from volproc.grid import Box
from volproc.kernels.runs import Raster, Runs, name_objects, open_planes

shapes = st.tuples(st.integers(1, 9), st.integers(1, 24), st.integers(1, 24))
seeds = st.integers(0, 2**16)
connectivities = st.sampled_from([6, 18, 26])


def runs_of(mask):
    box = Box.of((1, *mask.shape))
    return Runs.of_array(mask[None], box, Raster(box.shape)), box


@settings(max_examples=200)
@given(shapes, seeds, st.floats(0, 1), connectivities)
def test_runs_label_as_scipy_does(shape, seed, share, connectivity):
    mask = np.random.default_rng(seed).random(shape) < share
    runs, box = runs_of(mask)
    ids = np.unique(name_objects(runs, connectivity), return_inverse=True)[1] + 1
    assert np.array_equal(
        runs.with_values(ids).paint(box, int)[0], scipy_labels(mask, connectivity)
    )


@settings(max_examples=200)
@given(shapes, seeds, st.floats(0.5, 1))
def test_runs_open_as_scipy_does(shape, seed, share):
    mask = np.random.default_rng(seed).random(shape) < share
    runs, box = runs_of(mask)
    assert np.array_equal(open_planes(runs).clip(box).paint(box, bool)[0], opened(mask))


@settings(max_examples=25)
@given(shapes, st.tuples(*(st.integers(n, 12) for n in (2, 5, 5))), seeds, connectivities)
def test_any_block_gives_scipys_labels_and_table(shape, block, seed, connectivity):
    image = random_blobs(shape, seed, sigma=0.6)
    result = volproc.label(image, block=block, connectivity=connectivity)
    expected = scipy_labels(image > 0, connectivity)
    assert np.array_equal(result.labels, expected)
    assert_same_table(result.table, scipy_table(expected, image))


@pytest.mark.parametrize("block", [None, (3, 17, 23), (16, 9, 64)])
def test_rules_match_the_whole_volume(block):
    image = random_blobs((16, 60, 70), 1, sigma=1.6, share=0.12)
    rules = {"min_planes": 4, "min_voxels": 60, "max_drift_px": 2.5}
    result = volproc.label(image, rules="blebs", parameters=rules, block=block)
    assert np.array_equal(result.labels, ruled_labels(image > 0, **rules))
    assert result.count > 3
    assert set(result.rejected.reason) == set(rules)
    assert result.count + len(result.rejected) == scipy_labels(opened(image > 0)).max()


def test_tables_are_identical_to_the_last_bit_for_any_layout():
    image = random_blobs((12, 40, 40), 2) * 1e3
    tables = [
        volproc.label(image, block=block, workers=workers).table
        for block, workers in [(None, 1), ((5, 13, 9), 3)]
    ]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


@pytest.mark.parametrize(
    ("other", "counts"),
    [
        ((1, 1, 2), (1, 1, 1)),
        ((1, 2, 2), (2, 1, 1)),
        ((2, 2, 1), (2, 1, 1)),
        ((2, 2, 2), (2, 2, 1)),
    ],
)
def test_voxels_that_touch_across_a_face_an_edge_or_a_corner(other, counts):
    mask = np.zeros((4, 4, 4), np.uint8)
    mask[1, 1, 1] = mask[other] = 1
    found = [volproc.label(mask, block=(2, 2, 2), connectivity=c).count for c in (6, 18, 26)]
    assert tuple(found) == counts


def test_blocks_of_one_voxel_and_their_shards(tmp_path):
    mask = np.random.default_rng(0).random((3, 4, 4)) < 0.4
    result = volproc.label(mask, tmp_path / "s.zarr", block=(1, 1, 1), connectivity=6)
    stored = zarr.open_array(tmp_path / "s.zarr/labels/objects/0")
    assert stored.shards == (1, 1, 1)
    assert np.array_equal(stored[:], scipy_labels(mask, 6))
    assert result.count == stored[:].max()


def test_one_object_that_winds_through_every_block():
    mask = np.zeros((3, 21, 20), bool)
    mask[1, ::2] = mask[1, 1::4, -1] = mask[1, 3::4, 0] = True
    result = volproc.label(mask, block=(3, 4, 4), connectivity=6)
    assert result.table.voxels.tolist() == [mask.sum()]
    assert np.array_equal(result.labels, mask)


def test_more_objects_than_sixteen_bits_hold():
    mask = np.zeros((8, 280, 280), bool)
    mask[::2, ::2, ::2] = True
    result = volproc.label(mask, block=(4, 140, 99))
    assert result.count == 78_400
    assert np.array_equal(result.labels, scipy_labels(mask))
    assert np.array_equal(result.table.label, np.arange(1, 78_401))


def test_no_objects_gives_an_empty_table_with_its_columns():
    empty, full = (volproc.label(np.full((3, 5, 5), value, np.uint8)) for value in (0, 1))
    assert empty.count == len(empty.table) == 0
    assert empty.table.dtypes.equals(full.table.dtypes)
    assert not np.asarray(empty.labels).any()


def test_time_points_are_labelled_apart():
    image = np.stack([random_blobs((5, 20, 20), seed) for seed in (0, 0, 1)])
    result = volproc.label(image, axes="TZYX", block=(3, 8, 8))
    expected = [scipy_labels(volume > 0) for volume in image]
    counts = [int(labels.max()) for labels in expected]
    assert result.summary["count_by_time"] == counts
    for t, labels in enumerate(expected):
        assert np.array_equal(result.labels[t], (labels + sum(counts[:t])) * (labels > 0))


def test_micrometres_are_given_only_where_the_size_is_known():
    mask = np.ones((2, 3, 4), bool)
    assert not [column for column in volproc.label(mask).table if "_um" in column]
    row = volproc.label(mask, voxel_size_um=(2, 0.5, 0.5)).table.iloc[0]
    assert (row.volume_um3, row.z_um, row.x_um) == (12, 1, 0.75)


def test_rules_in_micrometres():
    mask = np.zeros((6, 20, 20), bool)
    mask[:3, :4, :4] = mask[:4, 10:14, 10:14] = True
    rule = {"min_depth_um": 8}
    assert volproc.label(mask, voxel_size_um=(2, 1, 1), parameters=rule).table.planes.tolist() == [
        4
    ]
    with pytest.raises(volproc.VolprocError, match="--voxel-size"):
        volproc.label(mask, parameters=rule)


def test_too_few_planes_for_the_rules_is_a_message_not_a_zero(tmp_path):
    with pytest.raises(volproc.VolprocError, match="min_planes=3"):
        volproc.label(np.ones((3, 30, 30)), tmp_path / "s.zarr", rules="blebs")
    assert not (tmp_path / "s.zarr").exists()
