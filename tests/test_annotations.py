import numpy as np
import pytest
import tifffile
import zarr
from marking import grainy, load, rectangle, save_zip, squares

from volproc import VolprocError
from volproc.io.planes import write_plane
from volproc.kernels.intensity import Intensity

TWO = squares([(5, 5), (30, 40)])
MASK = (TWO > 0).astype(np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, **options)


def outlined(path, seed=0):
    save(path, grainy(64, 80, seed=seed))
    save_zip(path.with_suffix(".zip"), [rectangle(5, 5, 15)])


def speckled():
    mask = 255 - 255 * MASK
    mask[60, 3] = mask[55:57, 70:72] = 0
    return mask


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (MASK, {}),
        (MASK * 255, {}),
        (MASK.astype(bool), {}),
        (MASK.astype(np.float32), {}),
        (MASK + 1, {}),
        (TWO.astype(np.uint16) * 300, {}),
        (np.stack([255 * (1 - MASK)] * 3, axis=-1), {"photometric": "rgb"}),
        (speckled(), {"colormap": np.tile(np.arange(255, -1, -1, dtype=np.uint16) << 8, (3, 1))}),
    ],
)
def test_every_kind_of_mask_gives_the_same_objects(tmp_path, mask, options):
    save(tmp_path / "A_Input.TIF", grainy(64, 80))
    save(tmp_path / "a_TRUTH.tiff", mask, **options)
    (tmp_path / "._a.tif").write_bytes(b"stray")
    (plane,) = load([tmp_path]).planes
    assert np.array_equal(plane.labels, TWO)
    assert np.array_equal(plane.pixels, grainy(64, 80))


def test_rgb_with_the_signal_in_one_colour(tmp_path):
    colours = np.zeros((64, 80, 3), np.uint8)
    colours[..., 1] = grainy(64, 80) // 8
    colours[60:62, 60:70] = 255  # a scale bar
    save(tmp_path / "a.tif", colours, photometric="rgb")
    save(tmp_path / "a_truth.tif", MASK)
    assert np.array_equal(load([tmp_path]).planes[0].pixels, colours[..., 1])
    colours[..., 0] = colours[::-1, :, 1]
    save(tmp_path / "a.tif", colours, photometric="rgb")
    with pytest.raises(VolprocError, match=r"a\.tif.*--channel"):
        load([tmp_path])


def test_only_annotated_planes_and_negatives_are_used(tmp_path):
    stack = grainy(9, 64, 80)
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 2}
    save(tmp_path / "a.tif", stack, imagej=True, resolution=(2, 2), metadata=metadata)
    save_zip(tmp_path / "a.zip", [rectangle(5, 5, 9, position=3), rectangle(5, 14, 9, position=3)])
    save(tmp_path / "b.tif", stack)
    save(tmp_path / "b_truth.tif", np.array([255 - 255 * MASK * (z == 6) for z in range(9)]))
    save(tmp_path / "Negatives" / "c.tif", stack[0])
    a, b, c = sorted(load([tmp_path]).planes, key=lambda plane: plane.name)
    assert [(p.z, p.labels.max()) for p in (a, b, c)] == [(2, 2), (6, 2), (0, 0)]
    assert np.array_equal(a.pixels, stack[2]) and a.voxel_size_um == (2, 0.5, 0.5)
    assert len({a.group, b.group, c.group}) == 3


def test_planes_of_a_store(tmp_path):
    stack = grainy(40, 64, 80)
    store = tmp_path / "nerve.zarr"
    zarr.create_array(store, data=stack, chunks=(8, 32, 32))
    save_zip(tmp_path / "nerve.zip", [rectangle(5, 5, 9, position=31)])
    save_zip(tmp_path / "nerve_z0007.zip", [rectangle(5, 5, 9)])
    for data in ([store], [tmp_path]):
        planes = load(data).planes
        assert np.array_equal([plane.pixels for plane in planes], stack[[7, 30]])
    (tmp_path / "nerve_z0007.zip").unlink()
    other = (tmp_path / "nerve.zip").rename(tmp_path / "RoiSet.zip")
    assert [plane.z for plane in load([store, other]).planes] == [30]


def test_groups_follow_animals_and_never_part_a_volume(tmp_path):
    for name in ("m1/a.tif", "m1/b.tif", "m2/a.tif"):
        outlined(tmp_path / name)
    for z, folder in enumerate(["round1", "round2"]):
        outlined(tmp_path / folder / f"plane{z}.tif")
        write_plane(
            tmp_path / folder / f"plane{z}.tif",
            grainy(64, 80),
            (None,) * 3,
            "v",
            z,
            Intensity(7, 3),
        )
    planes = load([tmp_path]).planes
    groups = [plane.group for plane in planes]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 3, 3]
    assert planes[-1].intensity == Intensity(7, 3)
    for name in ("one/s_z01.tif", "one/s_z02.tif", "one/t.tif"):
        outlined(tmp_path / name)
    groups = [plane.group for plane in load([tmp_path / "one"]).planes]
    assert groups[0] == groups[1] != groups[2]


def test_all_problems_are_named_at_once(tmp_path):
    outlined(tmp_path / "good.tif")
    half = np.zeros((64, 80), np.uint8)
    half[:38] = 255
    for name in ("lonely", "small", "outside", "half", "grey"):
        save(tmp_path / f"{name}.tif", grainy(64, 80))
    save(tmp_path / "small_truth.tif", MASK[:50])
    save(tmp_path / "half_truth.tif", half)
    save(tmp_path / "grey_truth.tif", grainy(64, 80))
    save_zip(tmp_path / "outside.zip", [rectangle(500, 500, 9)])
    save_zip(tmp_path / "orphan.zip", [rectangle(5, 5, 9)])
    outlined(tmp_path / "negatives" / "marked.tif")
    with pytest.raises(VolprocError, match="7 problems") as raised:
        load([tmp_path])
    for name in (
        "lonely",
        "small_truth",
        "outside",
        "half_truth",
        "grey_truth",
        "orphan",
        "marked",
    ):
        assert name in str(raised.value)
    assert "good" not in str(raised.value)


def test_annotations_without_any_object_are_named(tmp_path):
    save(tmp_path / "blank.tif", grainy(64, 80))
    save(tmp_path / "blank_truth.tif", 0 * MASK)
    with pytest.raises(VolprocError, match=r"no object at all.*blank_truth"):
        load([tmp_path])
    outlined(tmp_path / "good.tif")
    annotated = load([tmp_path])
    assert len(annotated.planes) == 2 and "blank_truth" in annotated.notes[0]
