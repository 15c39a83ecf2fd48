import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from marking import rectangle, save_zip
from matplotlib.path import Path as Polygon
from roifile import ROI_TYPE, ImagejRoi
from scipy.optimize import linear_sum_assignment

from volproc import VolprocError
from volproc.grid import Box
from volproc.io.roi_writer import write_outlines
from volproc.io.rois import read_outlines
from volproc.kernels.matching import score_labels
from volproc.kernels.outlines import fill_rings


def test_polygons_hold_the_pixels_whose_centres_are_inside():
    random = np.random.default_rng(0)
    rows, columns = np.mgrid[:30, :40]
    centres = np.column_stack([columns.ravel(), rows.ravel()]) + 0.5
    for _ in range(30):
        ring = random.uniform(-10, 50, (7, 2))
        expected = Polygon(ring).contains_points(centres).reshape(30, 40)
        assert np.array_equal(fill_rings([ring], Box.of((30, 40))), expected)


@given(labels=arrays(np.uint32, (7, 9), elements=st.sampled_from([0, 1, 2, 4_000_000_000])))
def test_labels_read_back_to_the_same_objects(labels, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "round.zip"
    count = write_outlines(path, [(2, labels)])
    back = read_outlines(path, (4, 7, 9)).labels(2)
    assert np.array_equal(back > 0, labels > 0)
    pairs = set(zip(back[back > 0], labels[labels > 0], strict=True))
    assert len(pairs) == back.max() == count == len(np.unique(labels[labels > 0]))


def test_ovals_and_curved_composites(tmp_path):
    oval = ImagejRoi(roitype=ROI_TYPE.OVAL, left=5, top=10, right=25, bottom=20)
    arch = np.array([0, 0, 0, 2, 30, 60, 60, 0, 4], np.float32)
    curve = ImagejRoi(roitype=ROI_TYPE.RECT, multi_coordinates=arch, shape_roi_size=len(arch))
    rows, columns = np.mgrid[:64, :64] + 0.5
    ellipse = ((columns - 15) / 10) ** 2 + ((rows - 15) / 5) ** 2 <= 1
    assert np.array_equal(
        read_outlines(save_zip(tmp_path / "o.zip", [oval]), (64, 64)).labels(0), ellipse
    )
    area = read_outlines(save_zip(tmp_path / "c.zip", [curve]), (64, 64)).labels(0).sum()
    assert area == pytest.approx(2 / 3 * 60 * 30, rel=0.01)


@pytest.mark.parametrize(
    ("fields", "channels", "plane"),
    [
        ({"position": 4}, 1, 3),
        ({"position": 8}, 2, 3),
        ({"z_position": 4, "c_position": 2, "t_position": 1}, 2, 3),
        ({"z_position": 1, "t_position": 2}, 1, 5),
        ({"name": "0004-0012-0013"}, 1, 3),
        ({"name": "0004-0012-0013-1"}, 1, 3),
    ],
)
def test_the_plane_comes_from_the_position_or_the_name(tmp_path, fields, channels, plane):
    path = save_zip(tmp_path / "a.zip", [rectangle(1, 1, 4, **fields)])
    assert read_outlines(path, (2, 5, 20, 20), channels).planes == [plane]
    assert read_outlines(path, (20, 20)).planes == [0]


@pytest.mark.parametrize(
    ("fields", "message"), [({"name": "0003-0002-1"}, "which plane"), ({"position": 6}, "plane 6")]
)
def test_outlines_that_fit_no_plane_are_refused(tmp_path, fields, message):
    with pytest.raises(VolprocError, match=message):
        read_outlines(save_zip(tmp_path / "a.zip", [rectangle(1, 1, 4, **fields)]), (5, 20, 20))


def test_what_is_clipped_or_left_out_is_reported(tmp_path):
    line = ImagejRoi(roitype=ROI_TYPE.LINE, x2=5, y2=5)
    touching = [rectangle(8, 8, 4), rectangle(8, 12, 4)]
    rois = [rectangle(-2, -3, 5), rectangle(-30, 0, 5), *touching, rectangle(8, 8, 4), line]
    outlines = read_outlines(save_zip(tmp_path / "a.zip", rois), (20, 20))
    assert sorted(np.bincount(outlines.labels(0).ravel())[1:]) == [6, 16, 16]
    for note, words in zip(outlines.notes, ["lines", "clipped", "no pixel", "repeat"], strict=True):
        assert words in note and "a.zip" in note


def test_a_zip_in_a_zip_counts_only_when_it_is_all_there_is(tmp_path):
    inner = save_zip(io.BytesIO(), [rectangle(1, 1, 3), rectangle(9, 9, 3)]).getvalue()
    for name, own in (("wrapped.zip", []), ("mixed.ZIP", [rectangle(5, 5, 3)])):
        with zipfile.ZipFile(save_zip(tmp_path / name, own), "a") as archive:
            archive.writestr("other.zip", inner)
            archive.writestr("__MACOSX/._other.roi", b"not an outline")
    assert read_outlines(tmp_path / "wrapped.zip").count == 2
    mixed = read_outlines(tmp_path / "mixed.ZIP")
    assert mixed.count == 1 and "other.zip" in mixed.notes[0]


def test_a_single_roi_file_and_damaged_ones(tmp_path):
    whole = ImagejRoi.frompoints([[0, 0], [8, 0], [8, 8], [0, 8]]).tobytes()
    (tmp_path / "one.ROI").write_bytes(whole)
    assert read_outlines(tmp_path / "one.ROI").labels(0).sum() == 64
    for name, data in (("cut.roi", whole[:70]), ("text.zip", b"no zip"), ("empty.roi", b"")):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(VolprocError, match=name):
            read_outlines(tmp_path / name)


@given(*[arrays(np.uint8, 24, elements=st.integers(0, 5), fill=st.nothing())] * 2)
def test_matching_is_as_large_as_an_optimal_assignment(predicted, true):
    overlaps = np.zeros((6, 6))
    overlaps[predicted, true] = 1
    best = overlaps[1:, 1:][linear_sum_assignment(overlaps[1:, 1:], maximize=True)].sum()
    score = score_labels(predicted, true)
    assert (score.matched, score.true) == (best, len(set(true) - {0}))
    assert score.shared_px == ((predicted > 0) & (true > 0)).sum()
