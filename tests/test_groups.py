"""Comparing groups: the sample sheet, the statistics, and the tables behind the plots."""

import numpy as np
import pandas as pd
import pytest
from pages import Page
from scipy import stats
from tubes import VOXEL_UM, tube

import volproc
from volproc.errors import VolprocError
from volproc.kernels.group_tests import compare_means
from volproc.reporting.samples import Notes, find_samples, read_members

COUNTS = {"m1_l": 2, "m1_r": 5, "m2_l": 3, "m2_r": 7, "m3_l": 1, "m3_r": 6, "m3_r2": 10}
SHEET = "sample,animal,group\n" + "".join(
    f"{name},{name[:2]},{'sham' if name[3] == 'l' else '=1+1<b>'}\n" for name in COUNTS
)


def dots(count):
    image = np.zeros((1, 3, 20), np.uint8)
    image[0, 1, : 2 * count : 2] = 1
    return image


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    for name, count in COUNTS.items():
        volproc.label(dots(count), folder / f"{name}.ome.zarr")
    return folder


def save(folder, text):
    (folder / "sheet.csv").write_bytes(text.encode())
    return folder / "sheet.csv"


def test_the_test_is_welchs_or_the_paired_one_where_those_apply():
    a, b = np.random.default_rng(0).normal(size=(2, 6)) * [[1], [3]]
    for names, expected in [
        (range(6), stats.ttest_rel(b, a)),
        (range(9, 13), stats.ttest_ind(b[:4], a, equal_var=False)),
    ]:
        found = compare_means(dict(enumerate(a)), dict(zip(names, b, strict=False)))
        assert found.p == pytest.approx(expected.pvalue)
        assert (found.ci_low, found.ci_high) == pytest.approx(tuple(expected.confidence_interval()))
    assert np.isnan(compare_means({"a": 1}, {"b": 2, "c": 3}).p)
    assert np.isnan(compare_means({"a": 1, "b": 1}, {"c": 1, "d": 1}).p)


def test_partly_paired_groups_keep_the_false_positive_rate():
    rng, p_values = np.random.default_rng(1), []
    for _ in range(2000):
        values = rng.normal(size=10) + rng.normal(size=(2, 10))
        groups = dict(enumerate(values[0, :8])), dict(enumerate(values[1, 2:], 2))
        p_values.append(compare_means(*groups).p)
    # Ignoring the pairs would give 1%.
    assert np.mean(np.array(p_values) < 0.05) == pytest.approx(0.05, abs=0.02)


def test_the_animal_is_the_unit_and_names_stay_text(stores, tmp_path):
    done = volproc.report(stores, tmp_path / "r.html", sheet=save(tmp_path, SHEET))
    assert done["notes"] == []
    animals = pd.read_csv(tmp_path / "r_tables" / "groups_objects_count.csv")
    assert animals["value"].tolist() == [2, 5, 3, 7, 1, 8]
    assert animals["group"].tolist() == ["sham", "'=1+1<b>"] * 3
    test = pd.read_csv(tmp_path / "r_tables" / "groups_differences.csv").iloc[0]
    assert (test["test"], test["animals"], test["difference"]) == (
        "paired",
        3,
        pytest.approx(14 / 3),
    )
    assert test["p"] == pytest.approx(stats.ttest_rel([5, 7, 8], [2, 3, 1]).pvalue)
    assert "m1_r m1 =1+1<b> objects count 5" in Page(tmp_path / "r.html").text


def test_a_sheet_reads_the_same_as_excel_saves_it(stores, tmp_path):
    samples = find_samples(stores, None, Notes())
    plain = "sample,animal,group,origin_um\nm1_l,m1,sham,120.5\nm2_l,m2,sham,0\n"
    excel = (
        "\ufeffNerves;;;\r\nSample;Animal;Group;Crush site (µm)\r\nM1_L;m1;sham;120,5\r\n;;;\r\n"
        "m2_l.ome.zarr\\;m2;Sham ;0\r\n"
    )
    notes = Notes()
    one, other = (read_members(save(tmp_path, text), samples, notes) for text in (plain, excel))
    assert one == other and one[0].origin_um == 120.5
    assert "not compared: m1_r, m2_r" in notes.warnings[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [("m9_l,m9,sham", r"No store matches 'm9_l' \(.*line 9\)"), ("M1_l,m1,x", "earlier row")],
)
def test_a_wrong_row_is_named(row, message, stores, tmp_path):
    with pytest.raises(VolprocError, match=message):
        volproc.report(stores, tmp_path / "r.html", sheet=save(tmp_path, SHEET + row))
    assert not (tmp_path / "r.html").exists()


def test_results_of_other_rules_are_not_compared_silently(stores, tmp_path):
    other = volproc.label(dots(4), tmp_path / "m4.ome.zarr", parameters={"min_voxels": 2})
    both, page = [stores / "m1_l.ome.zarr", other], tmp_path / "r.html"
    sheet = save(tmp_path, "sample,animal,group\nm1_l,m1,a\nm4,m4,b")
    with pytest.raises(VolprocError, match="min_voxels is 1 in m1_l; 2 in m4"):
        volproc.report(both, page, sheet=sheet)
    volproc.report(both, page, sheet=sheet, allow_mixed=True)
    assert "not made alike" in Page(page).text


def test_nerves_line_up_at_their_origins_and_share_one_threshold(tmp_path):
    image, along_um, radial = tube("straight")
    profiles = []
    for name, crush_um, gain in [("mild", 150, 1), ("severe", 300, 4)]:
        lesion = (radial <= 1) & (along_um > crush_um) & (along_um < crush_um + 50)
        channels = np.stack([image, 100 + gain * (200 * (radial <= 1) + 300 * lesion)])
        options = {"axes": "CZYX", "voxel_size_um": VOXEL_UM, "channel": 0}
        profiles.append(volproc.run("nerve-profile", channels, tmp_path / name, **options))
    sheet = save(tmp_path, "sample,animal,group,origin_um\nmild,1,a,150\nsevere,2,b,300")
    volproc.report(profiles, tmp_path / "r.html", sheet=sheet)
    tables = Page(tmp_path / "r.html").tables
    intensity, bright = (
        tables[f"profile_channel1_{measure}_by_position"][0].set_index(["group", "position_um"])
        for measure in ("intensity", "bright_fraction")
    )
    assert intensity["value"].groupby("group").idxmax().tolist() == [("a", 25), ("b", 25)]
    assert intensity["value"]["b", 25] == pytest.approx(2000, rel=0.05)
    assert bright["value"]["a"].max() == 0 and bright["value"]["b", 25] > 0.9
