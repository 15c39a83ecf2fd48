"""nerve-profile, on tubes whose answers follow from geometry."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from tubes import RADIUS_UM, VOXEL_UM, course, length_um, plant_spots, tube

import volproc
from volproc.cli import main
from volproc.errors import VolprocError
from volproc.kernels.morphology import erode, fill_planes, grow
from volproc.ops import coarse, nerve_intensity
from volproc.simulate.nerve import simulate_nerve

PIPELINE = Path(__file__).parents[1] / "pipelines" / "nerve-profile.toml"
AREA_MM2 = np.pi * RADIUS_UM**2 / 1e6


def profile(image, region=None, **parameters):
    options = {"axes": "CZYX"[-image.ndim :], "voxel_size_um": VOXEL_UM, "region": region}
    return volproc.run("nerve-profile", image, parameters=parameters, **options)


def assert_size(result, true_um):
    assert result.summary["length_um"] == pytest.approx(true_um, rel=0.02)
    assert result.summary["volume_mm3"] == pytest.approx(AREA_MM2 * true_um / 1000, rel=0.05)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("straight", {"noise": 0.4}),
        ("s", {"core": 0.2, "blur_um": 3}),
        ("half-circle", {"core": 0.2}),
        ("oblique", {"core": 0.2, "noise": 0}),
        ("upright", {}),
    ],
)
def test_length_and_volume(name, options):
    assert_size(profile(tube(name, **options)[0]), length_um(course(name)[0]))


def test_a_volume_that_is_averaged_and_sampled(monkeypatch):
    monkeypatch.setattr(coarse, "_MAX_READ_VOXELS", 400_000)
    monkeypatch.setattr(coarse, "_MAX_CELLS", 80_000)
    monkeypatch.setattr(nerve_intensity, "_ENOUGH_VOXELS", 5000)
    result = profile(tube("s")[0])
    assert result.summary["grid_um"] != list(VOXEL_UM)
    assert_size(result, length_um(course("s")[0]))
    # Cells a sixth of the radius wide take in some background at the surface.
    assert result.table["channel0_intensity"].between(900, 1000).all()


def test_a_nerve_that_runs_out_of_a_padded_volume():
    image = tube("straight", core=0.2)[0][:, :, 50:190]
    assert_size(profile(np.pad(image, [(0, 0), (30, 9), (0, 0)])), 420)


@pytest.mark.parametrize(("core", "volume_error"), [(0.9, 0.05), (0.22, 0.12)])
def test_a_simulated_nerve_with_its_eye_masked_out(core, volume_error):
    """The edge is blurred over a third of the radius, which makes a dark-cored nerve too thick."""
    settings = {"eye_radius_px": 40, "radius_px": 22, "margin_px": 16, "course": "straight"}
    settings["core_brightness"] = core
    nerve = simulate_nerve(shape=(44, 112, 420), seed=5, bleb_diameter_px=(4, 8), **settings)
    with_eye = volproc.run("nerve-profile", nerve.image).summary
    assert "eye" in with_eye["notes"][0]
    mask = np.ones((1, 7, 210), np.uint8)
    mask[:, :, :48] = 0
    found = volproc.run("nerve-profile", nerve.image, mask=mask).summary
    assert found["length_um"] == pytest.approx(nerve.length_um, rel=0.02)
    assert found["volume_mm3"] == pytest.approx(nerve.volume_um3 / 1e9, rel=volume_error)
    assert not found["notes"]


@pytest.mark.parametrize("keep", [slice(None), slice(1, None)])
def test_points_take_the_place_of_the_line(keep):
    image, line = tube("s")[0], course("s")[0]
    image[4:18, 20:, 115:125] = 3000  # a branch, as at the chiasm
    points = (line[np.linspace(1400, 200, 7).astype(int)] / VOXEL_UM - 0.5)[:, keep]
    result = profile(image, points=points)
    assert result.summary["length_um"] == pytest.approx(length_um(line[200:1401]), rel=0.02)
    assert result.summary["head"] == "right"
    areas_mm2 = result.table.eval("1000 * volume_mm3 / (end_um - start_um)")
    assert areas_mm2.median() == pytest.approx(AREA_MM2, rel=0.05)
    assert areas_mm2.max() < 1.7 * AREA_MM2


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """A store with a planted gradient of spots, and the true places of the spots."""
    image, along_um, radial = tube("half-circle", core=0.2)
    spots = plant_spots(along_um, radial, lambda along: 0.03 * (1 - along / 600), seed=3)
    image[spots] = 9000
    image[0, 0, 0] = 9000
    store = tmp_path_factory.mktemp("counted") / "nerve.ome.zarr"
    volproc.label(image, store, threshold=8000, voxel_size_um=VOXEL_UM)
    return store, along_um[spots], RADIUS_UM * (1 - radial[spots])


def test_objects_gain_their_places_and_the_gradient_is_recovered(counted, capsys):
    store, along_um, depth_um = counted
    assert main(["run", str(PIPELINE), str(store), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["count"], summary["outside_nerve"]) == (len(along_um), 1)
    result = volproc.open(store).results["profile"]
    placed = result.read_table("profile_objects")
    assert placed.iloc[0][["distance_um", "depth_um"]].isna().all()
    assert np.abs(placed["distance_um"][1:] - along_um).max() < 6
    assert np.abs(placed["depth_um"][1:] - depth_um).mean() < 2
    edges_um = np.append(result.table["start_um"], length_um(course("half-circle")[0]))
    planted = np.histogram(along_um, edges_um)[0] / (AREA_MM2 * np.diff(edges_um) / 1000)
    found, true = (
        np.polyfit(edges_um[:-1], d, 1) for d in (result.table["density_per_mm3"], planted)
    )
    assert found == pytest.approx(true, rel=0.08) and found[0] < 0
    turned = volproc.run("nerve-profile", store, name="turned", parameters={"head": "right"})
    total_um = turned.read_table("turned_objects")["distance_um"] + placed["distance_um"]
    assert np.allclose(total_um[1:], summary["length_um"], atol=0.01)
    with pytest.raises(VolprocError, match="head=left or head=right"):
        volproc.run("nerve-profile", store, name="other", parameters={"head": "top"})


def test_density_is_of_the_tissue_in_which_objects_were_counted(tmp_path):
    image, along_um, radial = tube("straight")
    image[plant_spots(along_um, radial, lambda along: 0.05, seed=1)] = 9000
    options = {"threshold": 8000, "voxel_size_um": VOXEL_UM, "region": ":,:,:113"}
    count = volproc.label(image, tmp_path / "s", **options).count
    result = volproc.run("nerve-profile", tmp_path / "s")
    counted_mm3 = AREA_MM2 * (113 * 3 - 64) / 1000
    assert result.summary["density_per_mm3"] == pytest.approx(count / counted_mm3, rel=0.03)
    assert result.table["density_per_mm3"].isna().tolist() == [False] * 6 + [True] * 6


def test_intensities_are_raw_less_the_background():
    image, along_um, radial = tube("s")
    stain = np.where((radial <= 1) & (along_um < 200), 800, np.where(radial <= 1, 100, 0))
    channels = np.stack([image, 300 + stain, 50 + 3 * stain]).astype(np.float32)
    channels[1, 11, 45, 120] = np.nan
    result = profile(channels, bright_threshold={"1": 500, "2": 250})
    table = result.table.drop([3, 4])  # the stain ends between them
    early = table["end_um"] < 200
    assert np.allclose(table["channel1_intensity"], np.where(early, 800, 100), rtol=0.03)
    assert np.allclose(table["channel2_intensity"], 3 * table["channel1_intensity"], rtol=1e-3)
    assert np.allclose(table["channel1_bright_fraction"], early, atol=0.03)
    assert np.allclose(table["channel2_bright_fraction"], 1, atol=0.03)
    assert table["channel0_bright_fraction"].isna().all()
    planes = tifffile.imread(Path(result, result.summary["straightened"]))
    pixel_um = result.summary["straightened_pixel_um"]
    assert (planes[1] > 450).any(axis=0).sum() * pixel_um == pytest.approx(200, abs=8)
    widths_um = (planes[1] > 50).sum(axis=0)[25 + round(200 / pixel_um) : -5] * pixel_um
    assert np.allclose(widths_um, 2 * RADIUS_UM, atol=8)


def test_layout_does_not_change_the_answer():
    image, options = tube("s")[0].astype(np.float32) / 7, {"voxel_size_um": VOXEL_UM}
    one = volproc.run("nerve-profile", image, workers=1, **options)
    other = volproc.run("nerve-profile", image, workers=3, block=(5, 31, 47), **options)
    assert one.table.equals(other.table)


def not_nerves():
    rng, shape = np.random.default_rng(0), (24, 80, 160)
    noise, (z, y, x) = rng.normal(500, 20, shape), np.indices(shape)
    return {
        "empty": np.zeros(shape),
        "noise": noise,
        "padded noise": np.pad(noise, [(0, 0), (20, 20), (0, 0)]),
        "uneven light": noise + 4 * y,
        "haze": noise + 300 * np.exp(-(((y - 40) / 30) ** 2) - ((x - 80) / 70) ** 2),
        "specks": noise + 900 * ndimage.maximum_filter(rng.random(shape) < 2e-4, 5),
        "ball": noise + 900 * ((2 * z - 24) ** 2 + (y - 40) ** 2 + (x - 80) ** 2 < 20**2),
    }


@pytest.mark.parametrize("name", not_nerves())
def test_a_volume_with_no_nerve_gives_a_message(name):
    with pytest.raises(VolprocError, match="Found no nerve"):
        profile(not_nerves()[name].astype(np.uint16))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"voxel_size_um": None}, "--voxel-size"),
        ({"axes": "TYX"}, "3D volume"),
        ({"parameters": {"points": "[1,1,1],[1,1,99]"}}, "outside"),
        ({"parameters": {"points": "[1,1,1],[1,1,1]"}}, "twice"),
        ({"parameters": {"points": "[1,1,1],[2,2]"}}, "all as"),
        ({"parameters": {"bright_threshold": "1,2"}}, "1 channel"),
        ({"parameters": {"objects": "blebs"}}, "no finished result"),
    ],
)
def test_mistakes_are_refused_before_any_work(options, message, tmp_path):
    options = {"voxel_size_um": VOXEL_UM} | options
    with pytest.raises(VolprocError, match=message):
        volproc.run("nerve-profile", np.zeros((8, 9, 9)), tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("share", [0.002, 0.5, 0.7])
def test_the_morphology_is_scipys(share):
    mask = np.random.default_rng(0).random((9, 23, 40)) < share
    for cells in (1, 3, 10):
        assert np.array_equal(grow(mask, cells), ndimage.maximum_filter(mask, 2 * cells + 1))
    assert np.array_equal(erode(mask), ndimage.binary_erosion(mask, border_value=1))
    for axis in range(3):
        filled = [ndimage.binary_fill_holes(plane) for plane in np.moveaxis(mask, axis, 0)]
        assert np.array_equal(fill_planes(mask, axis), np.stack(filled, axis))
