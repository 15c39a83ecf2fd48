import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from volproc import VolprocError
from volproc.grid import Box
from volproc.kernels.matching import score_labels
from volproc.simulate.nerve import Nerve, simulate_nerve
from volproc.simulate.nerve_planes import random_plane


def whole(image):
    return image.read(Box.of(image.info.shape), 0)[0]


def apply_rules(mask):
    """The default bleb rules, in SciPy."""
    cross = ndimage.generate_binary_structure(2, 1)[None]
    opened = ndimage.binary_dilation(ndimage.binary_erosion(mask, cross, border_value=1), cross)
    labels, _ = ndimage.label(opened, np.ones((3, 3, 3)))
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        inside = labels[window] == label
        if len(inside) >= 5 and inside.sum() >= 100:
            centres = [np.argwhere(plane).mean(axis=0) for plane in inside]
            if np.linalg.norm(np.diff(centres, axis=0), axis=1).max() <= 15:
                continue
        labels[window][inside] = 0
    return labels


@pytest.fixture(scope="module")
def nerve():
    return simulate_nerve(shape=(24, 200, 600), fill=0.5, blebs_per_mvox=40, seed=3)


@pytest.mark.parametrize("layer", ["image", "labels", "tissue"])
def test_any_cut_gives_the_same_voxels(nerve, layer):
    image = getattr(nerve, layer)
    expected, copy = whole(image), pickle.loads(pickle.dumps(image))
    rng = np.random.default_rng(0)
    for _ in range(4):
        start = rng.integers(0, (20, 150, 500))
        box = Box((0, *start.tolist()), (1, start[0] + 3, int(rng.integers(151, 201)), 555))
        np.testing.assert_array_equal(copy.read(box, 0)[0], expected[box.slices[1:]])


def test_a_corner_of_a_huge_volume_is_read_alone():
    huge = simulate_nerve(shape=(500, 4000, 8000), blebs_per_mvox=0.5, decoys=0.05)
    assert huge.image.read(Box.at((0, 250, 1800, 4000), (1, 1, 64, 64)), 0).std() > 0


def test_the_table_describes_the_labels_and_every_bleb_meets_the_rules(nerve):
    labels, table = whole(nerve.labels), nerve.blebs
    assert len(table["label"]) > 20
    np.testing.assert_array_equal(np.bincount(labels.ravel())[1:], table["voxels"])
    centres = ndimage.center_of_mass(labels > 0, labels, table["label"])
    np.testing.assert_allclose(centres, np.column_stack([table[a] for a in "zyx"]), atol=0.3)
    assert score_labels(apply_rules(labels > 0), labels).f1 == 1


def test_no_plain_threshold_counts_the_blebs(nerve):
    image, labels = nerve.arrays()
    thresholds = np.percentile(image, [80, 90, 95, 97, 98, 99, 99.5, 99.8])
    assert 0.1 < max(score_labels(apply_rules(image > t), labels).f1 for t in thresholds) < 0.7


def test_without_blebs_the_rest_of_the_nerve_is_the_same(nerve):
    healthy = Nerve(replace(nerve.settings, blebs_per_mvox=0))
    (image, labels), (without, none) = nerve.arrays(), healthy.arrays()
    assert not none.any()
    assert np.median(image[labels > 0] / without[labels > 0]) > 1.5
    assert (image == without).mean() > 0.8


@pytest.mark.parametrize(
    "course",
    [{"course": "s"}, {"course": "half-circle"}, {"course": "straight", "rise_planes": 12}],
)
def test_length_and_volume_are_those_of_the_tissue(course):
    nerve = simulate_nerve(shape=(32, 200, 300), radius_px=14, margin_px=20, **course)
    tissue, line = whole(nerve.tissue), nerve.centre_line()
    size_um = np.array(nerve.settings.voxel_size_um)
    assert tissue.sum() * size_um.prod() == pytest.approx(nerve.volume_um3, rel=0.03)
    length_um = np.linalg.norm(np.diff(line * size_um, axis=0), axis=1).sum()
    assert length_um == pytest.approx(nerve.length_um, rel=0.005)
    assert tissue[tuple(np.round(line[2:-2]).astype(int).T)].all()


def test_the_nerve_fills_the_share_asked_for(nerve):
    assert whole(nerve.tissue).mean() == pytest.approx(0.5, abs=0.02)


def test_density_follows_the_gradient():
    nerve = simulate_nerve(shape=(64, 512, 4096), density_ends=(2, 0), course="straight")
    assert np.mean(nerve.blebs["along_um"] < nerve.length_um / 2) == pytest.approx(0.75, abs=0.08)


def test_an_unknown_setting_is_named():
    with pytest.raises(VolprocError, match="stripes"):
        simulate_nerve(stripe=0.5)


def test_random_planes_are_seeded_and_their_blebs_are_bright():
    for seed in range(20):
        image, blebs = random_plane(np.random.default_rng(seed))
        np.testing.assert_array_equal(image, random_plane(np.random.default_rng(seed))[0])
        assert np.isfinite(image).all()
        if blebs.any():
            ring = ndimage.binary_dilation(blebs, iterations=4) & ~blebs
            assert image[blebs].mean() > image[ring].mean()
