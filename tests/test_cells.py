import numpy as np
import pytest
from scipy import ndimage
from skimage.exposure import equalize_hist

from volproc.kernels.cells import CELL, CORE, CellLimits, cell_cores, find_cells
from volproc.kernels.ctc import score_frame
from volproc.kernels.frames import Preprocessing
from volproc.simulate.timelapse import simulate_timelapse


def disc(y, x, radius, shape=(80, 120)):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return (rows - y) ** 2 + (columns - x) ** 2 <= radius**2


def count(labels):
    return len(np.unique(labels[labels > 0]))


def test_the_size_filter_and_hole_filling_agree_with_scipy():
    noise = np.random.default_rng(0).normal(size=(150, 150))
    mask = ndimage.gaussian_filter(noise, 1) > 0.08
    blobs, _ = ndimage.label(mask, np.ones((3, 3)))
    large = mask & (np.bincount(blobs.ravel()) >= 30)[blobs]
    expected = ndimage.binary_fill_holes(large)
    assert (expected & ~mask).any() and (mask & ~expected).any()
    cells = find_cells(mask.view(np.uint8), CellLimits(30, None))
    np.testing.assert_array_equal(cells > 0, expected)


@pytest.mark.parametrize(("split_area_px", "cells"), [(2000, 2), (3000, 1), (None, 1)])
def test_the_watershed_splits_only_large_blobs(split_area_px, cells):
    mask = disc(40, 40, 20) | disc(40, 75, 20)
    found = find_cells(mask.view(np.uint8), CellLimits(438, split_area_px))
    assert count(found) == cells
    assert count(found[:, :56]) == count(found[:, 60:]) == 1
    np.testing.assert_array_equal(found > 0, mask)


def test_a_cell_in_a_hole_is_kept_and_a_speck_is_filled_in():
    mask = (disc(40, 60, 35) & ~disc(40, 60, 25)) | disc(40, 50, 8) | disc(40, 72, 2)
    found = find_cells(mask.view(np.uint8), CellLimits(50, None))
    np.testing.assert_array_equal(found == found[40, 50], disc(40, 50, 8))
    np.testing.assert_array_equal(found > 0, disc(40, 60, 35))
    assert count(found) == 2


def test_cores_separate_crowded_cells_and_leave_the_gaps_among_them():
    truth = simulate_timelapse((1, 128, 128), radius_px=6, coverage=0.7).labels[0]
    assert ndimage.label(truth)[1] < count(truth) / 5
    mask = np.where(cell_cores(truth), CORE, CELL * (truth > 0)).astype(np.uint8)
    found = find_cells(mask, CellLimits(8, None))
    score = score_frame(found, truth)
    assert score.det > 0.98 and score.seg > 0.93 and score.spurious == 0
    gaps = ndimage.binary_fill_holes(truth) & (truth == 0)
    assert gaps.sum() > 100 and np.mean(found[gaps] > 0) < 0.01


def test_equalisation_agrees_with_scikit_image():
    frame = np.random.default_rng(0).gamma(2, 300, (200, 200)).astype(np.uint16)
    flat = Preprocessing("equalise").apply_whole(frame) / np.sqrt(12) + 0.5
    np.testing.assert_allclose(flat, equalize_hist(frame), atol=0.003)


@pytest.mark.parametrize("normalisation", ["compress", "equalise"])
def test_normalisation_ignores_gain_and_offset_and_survives_bad_pixels(normalisation):
    apply = Preprocessing(normalisation, bin_px=2).apply_whole
    frame = simulate_timelapse((1, 61, 75)).frames[0]
    np.testing.assert_allclose(apply(frame * 16 + 33_000), apply(frame), atol=1e-4)
    for odd in (np.where(frame > 130, np.nan, frame), np.zeros_like(frame), frame * np.nan):
        assert np.isfinite(apply(odd)).all()
