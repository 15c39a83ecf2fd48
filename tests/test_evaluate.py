import json
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import tifffile
from marking import grainy, rectangle, save_zip, squares
from PIL import Image
from scipy import ndimage

import volproc
from volproc import VolprocError
from volproc.cli import main
from volproc.kernels.matching import score_labels


def counts(scores):
    return [scores[key] for key in ("true_positives", "false_positives", "false_negatives")]


@pytest.fixture
def result():
    """Three columns through all planes."""
    return np.array([squares([(5, 5), (5, 40), (40, 5)])] * 8)


def test_outlines_score_their_own_planes_only(tmp_path, result, capsys):
    tifffile.imwrite(tmp_path / "result.tif", result)
    tifffile.imwrite(tmp_path / "nerve.tif", grainy(8, 64, 80))
    rois = [rectangle(5, 5, 15, position=3), rectangle(40, 50, 15, position=3)]
    save_zip(tmp_path / "nerve.zip", rois)
    files = [str(tmp_path / name) for name in ("result.tif", "nerve.zip", "overlay.png")]
    assert (
        main(["evaluate", *files[:2], "--measure", "objects", "--overlay", files[2], "--json"]) == 0
    )
    scores = json.loads(capsys.readouterr().out)
    assert counts(scores) == [1, 2, 1]
    assert [scores[key] for key in ("precision", "recall", "f1", "jaccard")] == [
        1 / 3,
        0.5,
        0.4,
        0.25,
    ]
    red, green, blue = np.asarray(Image.open(files[2]).convert("RGB")).astype(int).T
    assert ((red == green) & (green == blue) & (red > 20) & (red < 230)).mean() > 0.4  # the image
    assert (red - blue > 100).sum() > 1000  # the extra objects


def test_one_person_against_another(tmp_path):
    for person, rois in {
        "ann": [rectangle(5, 5, 10), rectangle(5, 15, 10)],
        "ben": [rectangle(5, 5, 20), rectangle(90, 90, 5)],
    }.items():
        (tmp_path / person).mkdir()
        save_zip(tmp_path / person / "a.zip", rois)
        save_zip(tmp_path / person / "b.zip", rois[:1])
    assert counts(volproc.evaluate(tmp_path / "ann/a.zip", tmp_path / "ben/a.zip")) == [1, 1, 1]
    assert counts(volproc.evaluate(tmp_path / "ann", tmp_path / "ben")) == [2, 1, 1]


def test_a_folder_of_sampled_planes_as_truth(tmp_path, result):
    result[6] = 0
    for z in (1, 6):
        save_zip(tmp_path / f"nerve_z{z:04}.zip", [rectangle(5, 5, 15)])
    assert counts(volproc.evaluate(result, tmp_path)) == [1, 2, 1]


def test_empty_planes_count_in_a_volume_and_not_between_annotated_planes(result):
    truth = np.zeros_like(result)
    truth[[1, 5]] = squares([(5, 5)])
    assert counts(volproc.evaluate(result, truth)) == [2, 4, 0]
    assert counts(volproc.evaluate(result, truth, settings={"planes": "all"})) == [1, 2, 1]
    truth[1:6] = truth[1]
    result[7, 50:55, 60:65] = 4
    assert counts(volproc.evaluate(result, truth)) == [1, 3, 0]
    assert counts(volproc.evaluate(result, truth, settings={"planes": "annotated"})) == [5, 10, 0]


@pytest.mark.parametrize("seed", range(3))
def test_streamed_masks_score_as_scipys_labels_do(seed):
    masks = np.random.default_rng(seed).random((2, 12, 30, 30)) < 0.08
    first, second = (ndimage.label(mask, np.ones((3, 3, 3)))[0] for mask in masks)
    whole = score_labels(first, second)
    for pair in (masks, (first, masks[1]), (first, second)):
        scores = volproc.evaluate(*pair, settings={"planes": "all"})
        assert (scores["f1"], scores["jaccard"]) == (whole.f1, whole.jaccard)
        assert scores["truth_count"] == second.max()


def test_specks_in_a_mask_count_for_neither_side(tmp_path):
    labels = squares([(5, 5), (30, 40)])
    mask = np.where(labels, 0, 255).astype(np.uint8)
    mask[60, 3] = mask[60, 70] = 0
    labels[60, 3] = 3
    tifffile.imwrite(tmp_path / "truth.tif", mask)
    assert counts(volproc.evaluate(labels, tmp_path / "truth.tif")) == [2, 0, 0]


def test_memory_follows_the_plane():
    plane = squares([(5, 5), (300, 400)], shape=(512, 512)).astype(np.uint32)
    volume = da.broadcast_to(da.from_array(plane), (200, 512, 512), chunks=(2, 512, 512))
    volproc.evaluate(plane, plane)  # imports
    tracemalloc.start()
    scores = volproc.evaluate(volume, volume)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts(scores) == [2, 0, 0] and peak < volume.nbytes / 8


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda truth: truth[:, :60], {}, "same size"),
        (lambda truth: 0 * truth, {}, "no objects"),
        (lambda truth: truth / 7, {}, "fractional"),
        (lambda truth: truth, {"measure": "object"}, "Did you mean 'objects'"),
        (lambda truth: truth, {"overlay": "no/such/folder/a.png"}, "overlay"),
    ],
)
def test_mistakes_get_a_message(result, change, options, message):
    with pytest.raises(VolprocError, match=message):
        volproc.evaluate(result, change(result), **options)
