import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import volproc
from volproc.errors import VolprocError
from volproc.kernels.ctc import CtcScore, score_frame

LABELS = arrays(np.uint16, (6, 7), elements=st.sampled_from([0, 0, 1, 2, 900]))


@given(LABELS, LABELS, st.integers(0, 3))
def test_scores_follow_the_challenges_definition(result, reference, border):
    inner = np.s_[border : 6 - border, border : 7 - border]
    found, true = ([a == i for i in set(a[inner].ravel()) - {0}] for a in (result, reference))
    matches = [
        (i, (f & t).sum() / (f | t).sum())
        for i, f in enumerate(found)
        for t in true
        if (f & t).sum() > t.sum() / 2
    ]
    used = len({i for i, _ in matches})
    assert score_frame(result, reference, border) == CtcScore(
        len(true),
        pytest.approx(sum(jaccard for _, jaccard in matches)),
        len(matches) - used,
        len(true) - len(matches),
        len(found) - used,
    )


def test_the_challenges_published_values():
    if "VOLPROC_CTC_TEST_DATA" not in os.environ:
        pytest.skip("set VOLPROC_CTC_TEST_DATA to the Challenge's testing_dataset folder")
    folder = Path(os.environ["VOLPROC_CTC_TEST_DATA"])
    assert round(volproc.evaluate(folder / "01_RES", folder / "01_GT", "ctc")["seg"], 6) == 0.232874
    assert volproc.evaluate(folder / "03_RES", folder / "03_GT", "ctc")["det"] == 0.688


def save(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, np.array(rows, np.uint16), photometric="minisblack")


@pytest.fixture
def challenge(tmp_path):
    save(tmp_path / "01/t000.tif", [9, 9, 0, 9, 9, 0])
    save(tmp_path / "01_RES/mask000.tif", [1, 1, 1, 1, 1, 0])
    save(tmp_path / "01_RES/MASK001.TIF", [1, 1, 1, 0, 0, 2])
    save(tmp_path / "01_GT/TRA/man_track000.tif", [1, 0, 0, 2, 0, 0])
    save(tmp_path / "01_GT/TRA/man_track001.tif", [1, 0, 0, 2, 0, 0])
    save(tmp_path / "01_GT/SEG/man_seg001.tif", [7, 7, 0, 0, 0, 0])
    return tmp_path


@pytest.mark.parametrize(
    ("truth", "seg", "det"),
    [
        ("01_GT", 2 / 3, 0.6),
        ("01", 2 / 3, 0.6),
        ("01_GT/SEG", 2 / 3, None),
        ("01_GT/TRA", None, 0.6),
    ],
)
def test_folders_give_whichever_measure_the_truth_allows(challenge, truth, seg, det):
    scores = volproc.evaluate(challenge / "01_RES", challenge / truth, "ctc")
    assert (scores["seg"], scores["det"]) == (seg, det)
    assert scores["op_csb"] == ((seg + det) / 2 if seg and det else None)


def test_outlines_of_one_plane_are_scored_in_that_plane(tmp_path):
    save(tmp_path / "RES/mask000.tif", [[1, 1, 0, 0]], [[1, 1, 1, 1]])
    save(tmp_path / "GT/SEG/man_seg_000_001.tif", [0, 5, 5, 5])
    assert volproc.evaluate(tmp_path / "RES", tmp_path / "GT", "ctc")["seg"] == 0.75


def test_empty_frames_of_a_truth_stack_count_unless_skipped():
    result = np.array([[[1, 0, 2]], [[1, 0, 2]]], np.uint16)
    truth = result * np.array([1, 0], np.uint16)[:, None, None]
    assert volproc.evaluate(result, truth, "ctc")["det"] == 0.9
    assert volproc.evaluate(result, truth, "ctc", settings={"skip_empty_frames": True})["det"] == 1


def test_a_result_that_does_not_fit_the_truth_is_refused(challenge):
    result, truth = challenge / "01_RES", challenge / "01_GT"
    with pytest.raises(VolprocError, match="frames, not labels"):
        volproc.evaluate(challenge / "01", truth, "ctc")
    with pytest.raises(VolprocError, match="nothing to score"):
        volproc.evaluate(result, truth, "ctc", settings={"border_px": 50})
    save(result / "mask000.tif", [1, 1])
    with pytest.raises(VolprocError, match="Frame 0 has the shape"):
        volproc.evaluate(result, truth, "ctc")
    (result / "mask000.tif").unlink()
    with pytest.raises(VolprocError, match="Frame 0 has truth and no result"):
        volproc.evaluate(result, truth, "ctc")
