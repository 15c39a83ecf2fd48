"""The report on each recipe, as a file and in a browser."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from pages import Page
from stacks import disc_model, disc_pixels, write_stack
from tubes import VOXEL_UM, tube

import volproc
from volproc.cli import main
from volproc.errors import VolprocError
from volproc.models.file import Model, ModelCard
from volproc.reporting import projections, views
from volproc.simulate.nerve import simulate_nerve

NAME = "<b>=1+1"
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def nerve(tmp_path_factory):
    """A report on blebs and their profile, and the folder with its store and tables."""
    folder = tmp_path_factory.mktemp("nerve")
    settings = {"shape": (28, 128, 320), "blebs_per_mvox": 80, "bleb_diameter_px": (5, 12)}
    image = simulate_nerve(seed=4, **settings).image
    blebs = volproc.run("blebs", image, folder / "n.ome.zarr", model="starter", name=NAME)
    volproc.run("nerve-profile", folder / "n.ome.zarr")
    words = [folder / "n.ome.zarr", "-o", folder / "r.html", "--tables", folder / "tables"]
    assert main(["report", *map(str, words)]) == 0
    return folder, blebs


def test_it_shows_the_count_the_rules_and_how_it_was_made(nerve):
    folder, blebs = nerve
    page, summary = Page(folder / "r.html"), blebs.summary
    assert f"{blebs.count} blebs {summary['rejected']} rejected by the rules" in page.text
    assert f"Rejected: too few planes ({summary['rejected_by']['min_planes']})" in page.text
    for words in ("starter weights were used", "at least 5 planes", "Straightened", f"n: {NAME}"):
        assert words in page.text
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert "script" not in page.tags
    assert "predict" in page.tables["stage_times"][0]["stage"].tolist()
    assert page.tables["profile"][0]["count"].sum() == blebs.count
    written = pd.read_csv(folder / "tables" / "n_profile_profile.csv")
    assert written.equals(page.tables["profile"][0])


def test_a_rules_curve_is_what_running_again_gives(tmp_path):
    image, used = (
        np.random.default_rng(0).random((12, 60, 60)) < 0.05,
        {"min_planes": 2, "min_voxels": 3},
    )
    used["max_drift_px"] = 2
    volproc.report(volproc.label(image, parameters=used), tmp_path / "r.html")
    tables = Page(tmp_path / "r.html").tables
    for rule, threshold in {"min_planes": 3, "min_voxels": 5, "max_drift_px": 1}.items():
        curve = tables[f"count_by_{rule}"][0].set_index(rule)["count"]
        assert curve[threshold] == volproc.label(image, parameters=used | {rule: threshold}).count
        assert curve[threshold] < curve[used[rule]]


def test_in_a_browser(nerve):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(url := (nerve[0] / "r.html").as_uri())
        assert page.locator("h2").first.inner_text() == f"n: {NAME}"
        assert page.locator("h2 b").count() == 0
        assert page.locator("img").count() > 25
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        # The first scale bar is 50 µm, on a picture of 320 µm.
        bar, frame = (page.locator(name).first for name in (".bar", ".frame"))
        share = bar.bounding_box()["width"] / frame.bounding_box()["width"]
        assert (bar.inner_text(), share) == ("50 µm", pytest.approx(50 / 320, rel=0.01))
        with page.expect_download() as download:
            page.locator("a[download='count_by_min_voxels.csv']").click()
        assert pd.read_csv(download.value.path()).columns.tolist() == ["min_voxels", "count"]
        assert page.locator("path.kept").first.is_visible()
        page.uncheck("#outlines")
        assert not page.locator("path.kept").first.is_visible()
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [r for r in requests if not r.startswith("data:")] == [url] and not complaints


def test_outlines_lie_on_their_objects_at_a_coarse_level(tmp_path, monkeypatch):
    monkeypatch.setattr(projections, "_QUICK_VOXELS", 100_000)
    image = np.zeros((16, 200, 400), np.uint8)
    image[4:12, 40:80, 280:360] = image[1, 151, 51] = 9
    volproc.report(volproc.label(image), tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert page.pictures[0].shape == (50, 100)
    assert np.argwhere(page.pictures[0] > 128).min(axis=0).tolist() == [10, 70]
    assert page.paths[0] == ("kept", "M70 10 70 20 90 20 90 10zM12.4 37.4H13.4V38.4H12.4z")


def test_a_crowded_volume_is_outlined_in_a_slab(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_MAX_OUTLINED", 100)
    image = np.zeros((20, 20, 20), np.uint8)
    image[::2, ::2, ::2] = 1
    volproc.report(volproc.label(image), tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert "too many objects" in page.text and "planes 8 to 9" in page.text
    assert page.paths[0][1].count("M") == 100


@pytest.mark.parametrize(
    ("image", "options", "words"),
    [
        (np.zeros((6, 9, 9)), {"rules": "blebs"}, "0 objects"),
        (np.full((1, 1), 3), {}, "1 objects"),
        (np.where(np.eye(30), np.inf, np.nan)[None], {"region": "0:9,:"}, "By region"),
        (np.ones((3, 8, 8)), {"axes": "TYX"}, "Count over time"),
    ],
)
def test_odd_volumes(image, options, words, tmp_path):
    volproc.report(volproc.label(image, **options), tmp_path / "r.html")
    assert words in Page(tmp_path / "r.html").text


def test_cells_in_a_time_lapse(tmp_path):
    from volproc.models.mimo import MimoUNet
    from volproc.models.weights import weights_of

    architecture = {"planes_in": 2, "planes_out": 2, "head": "sigmoid", "width": 2, "depth": 1}
    weights = {name: 0 * value for name, value in weights_of(MimoUNet(**architecture)).items()}
    weights["logits.bias"] += 9  # so each frame is one cell
    sizes = {"smallest_cell_px": 20, "mean_cell_px": 2000}
    model = Model(ModelCard("timelapse", architecture, postprocessing=sizes), weights)
    cells = volproc.run("timelapse", np.ones((4, 32, 32), np.uint8), model=model, axes="TYX")
    volproc.report(cells, tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert "4 cells" in page.text and "Frame 3." in page.text and "MIMO U-Net" in page.text
    assert page.tables["by_time"][0]["count"].tolist() == [1] * 4


def test_counting_frames(tmp_path):
    model, discs = disc_model(tmp_path / "m.safetensors"), [(1, 24, 24), (2, 36, 16), (2, 14, 40)]
    one = volproc.run(
        "best-focus", disc_pixels(discs).transpose(3, 0, 1, 2), model=model, axes="CZYX"
    )
    volproc.report(one, tmp_path / "one.html")
    page = Page(tmp_path / "one.html")
    assert "2 of 3 counted" in page.text and ("exclusion", "M16 0V48H48V64") in page.paths
    for animal, count in {"m1": 1, "m2": 3}.items():
        write_stack(tmp_path / "tree" / animal / "section1" / "stack.tif", discs[:count])
    study = volproc.run("best-focus", tmp_path / "tree", tmp_path / "study", model=model)
    (tmp_path / "sheet.csv").write_text("sample,animal,group\nm1,m1,a\nm2,m2,b\n")
    volproc.report(study, tmp_path / "study.html", sheet=tmp_path / "sheet.csv")
    page = Page(tmp_path / "study.html")
    assert page.tables["neurons_counted"][0]["value"].tolist() == [1, 2]
    assert page.pictures[0][24, 24].tolist() == [80, 60, 40]
    (tmp_path / "tree").rename(tmp_path / "moved")
    volproc.report(study, tmp_path / "study.html")
    assert "2 stacks have moved" in Page(tmp_path / "study.html").text


def test_no_file_of_the_users_is_replaced(tmp_path):
    result, page = volproc.label(np.ones((2, 2))), tmp_path / "r.html"
    page.write_text("mine")
    with pytest.raises(VolprocError, match="--overwrite"):
        volproc.report(result, page)
    assert page.read_text() == "mine"
    volproc.report(result, page, overwrite=True)
    first = page.read_bytes()
    volproc.report(result, page)
    assert page.read_bytes() == first


def test_a_bad_store_is_named_and_does_not_stop_the_rest(tmp_path, capsys):
    for name in ("good", "damaged"):
        volproc.label(np.ones((2, 2)), tmp_path / f"{name}.ome.zarr")
    (tmp_path / "damaged.ome.zarr/tables/objects/table.parquet").write_bytes(b"")
    volproc.ingest(np.ones((2, 2)), tmp_path / "bare.ome.zarr")
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "r.html"), "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["failed"]) == 2
    page = Page(tmp_path / "r.html")
    assert "good: objects" in page.text and "is damaged" in page.text
    with pytest.raises(VolprocError, match="no finished result"):
        volproc.report(tmp_path / "bare.ome.zarr", tmp_path / "r.html")


def test_a_profile_that_is_older_than_its_objects_says_so(tmp_path):
    options = {"voxel_size_um": VOXEL_UM, "overwrite": True}
    volproc.label(tube("straight")[0], tmp_path / "s", threshold=3190, **options)
    profile = volproc.run("nerve-profile", tmp_path / "s")
    volproc.label(tmp_path / "s", threshold=3200, overwrite=True)
    assert "Run nerve-profile again" in volproc.report(profile, tmp_path / "r.html")["notes"][0]


def test_notebook_displays(nerve, tmp_path):
    folder, blebs = nerve
    volume = volproc.open(folder / "n.ome.zarr")
    for shown in (volume, blebs, volume.results["profile"]):
        (tmp_path / "cell.html").write_text(shown._repr_html_(), encoding="utf-8")
        page = Page(tmp_path / "cell.html")
        assert NAME in page.text and page.pictures[0].shape == (128, 320, 3)
        assert (np.ptp(page.pictures[0], axis=2) > 50).any() == (shown is blebs)
