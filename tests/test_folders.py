import imagecodecs
import numpy as np
import pytest
import tifffile
from format_files import (
    assert_reads_as,
    cut,
    list_series,
    noise,
    ome_xml,
    write_planes,
    write_stack,
)
from PIL import Image

from volproc import VolprocError
from volproc.io.collection import find_members
from volproc.io.sources import open_image, read_whole


def test_planes_are_in_numeric_order_and_strays_ignored(tmp_path):
    values = noise(11, 8, 9)
    write_planes(tmp_path, values, [f"z{i + 1}.{('tif', 'TIF', 'tiff')[i % 3]}" for i in range(11)])
    for stray in ("Thumbs.db", ".DS_Store", "._z1.tif", "notes.txt", "z1_truth.tif", "RoiSet.zip"):
        (tmp_path / stray).write_bytes(b"stray")
    assert_reads_as(tmp_path, values)


def test_a_projection_beside_the_planes_is_left_out_with_a_warning(tmp_path, caplog):
    values = noise(5, 8, 9)
    write_stack(write_planes(tmp_path, values) / "MAX.tif", values.max(axis=0))
    assert_reads_as(tmp_path, values)
    assert "MAX.tif" in caplog.text


def test_planes_may_keep_the_header_of_the_stack_they_came_from(tmp_path):
    values, header = noise(3, 30, 40), "ImageJ=1.54\nimages=3\nslices=3\n"
    assert_reads_as(write_planes(tmp_path, values, description=header, metadata=None), values)


@pytest.mark.parametrize(
    "stems",
    [
        ["z0", "z2", "z4"],
        ["Z-020.07", "Z-019.02", "Z-018.05"],
        ["Z-001.50", "Z-000.50", "Z000.50", "Z+001.50"],
        ["a_z-2", "a_z-1", "a_z0", "a_z1"],
        ["a_z-1", "a_z-2", "a_z-3"],
        ["120000_340000_000000", "120000_340000_000017", "120000_340000_000033"],
        ["1_13-59-58", "2_13-59-59", "3_14-00-01"],
        ["img_z1_0935", "img_z2_0917", "img_z3_0999"],
        ["s1", "s2", "s3"],
        ["slice (1)", "slice (2)", "slice (3)"],
    ],
    ids=lambda stems: stems[0],
)
def test_ways_to_number_planes(tmp_path, stems):
    values = noise(len(stems), 8, 9)
    write_planes(tmp_path, values, [f"{stem}.tif" for stem in stems])
    assert open_image(tmp_path).info.axes == "ZYX"
    assert_reads_as(tmp_path, values)


@pytest.mark.parametrize(
    ("stems", "named"),
    [
        (["z01", "z02", "z04"], r"z03\.tif is missing"),
        (["z0", "z2", "z6"], r"z4\.tif is missing"),
        (["Z-003.00", "Z-002.01", "Z-000.02"], r"between Z-002\.01\.tif and Z-000\.02"),
        (["c1_z1", "c1_z2", "c2_z1"], r"c2_z2\.tif is missing"),
        (["z1", "z01", "z2"], "same number"),
    ],
)
def test_a_gap_is_named(tmp_path, stems, named):
    write_planes(tmp_path, noise(3, 8, 9), [f"{stem}.tif" for stem in stems])
    with pytest.raises(VolprocError, match=named):
        open_image(tmp_path)


@pytest.mark.parametrize("bad", [0, 1, 4])
@pytest.mark.parametrize("fault", ["cut", "empty", "size", "type"])
def test_a_bad_plane_is_named_on_opening(tmp_path, bad, fault):
    path = write_planes(tmp_path, noise(5, 30, 40)) / f"z{bad}.tif"
    if fault in ("cut", "empty"):
        cut(path, 0.6 * (fault == "cut"))
    else:
        write_stack(path, noise(31, 40) if fault == "size" else noise(30, 40, dtype="uint8"))
    with pytest.raises(VolprocError, match=rf"z{bad}\.tif"):
        open_image(tmp_path)


def test_a_turned_plane_of_the_same_length_is_named_on_reading(tmp_path):
    write_stack(write_planes(tmp_path, noise(5, 30, 40)) / "z1.tif", noise(40, 30))
    with pytest.raises(VolprocError, match=r"z1\.tif is 40 × 30"):
        read_whole(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "channels", "names"),
    [
        ("a_t{t}_z{z}_ch0{c}.tif", "01", ()),
        ("C{c}-a_T{t}_{z}.tif", "12", ()),
        ("img_channel00{c}_position000_time{t}_z00{z}.tif", "01", ()),
        ("{c} t{t} plane {z}.tif", ["DAPI", "GFP"], ("DAPI", "GFP")),
        ("a_{c}nm_t{t}z{z}.tif", [488, 561], ("488 nm", "561 nm")),
    ],
)
def test_channels_and_times_come_from_names(tmp_path, pattern, channels, names):
    values = noise(2, 2, 3, 8, 9)
    for c, t, z in np.ndindex(values.shape[:3]):
        write_stack(tmp_path / pattern.format(c=channels[c], t=t, z=z), values[c, t, z])
    assert_reads_as(tmp_path, values)
    assert open_image(tmp_path).info.channel_names == names


def test_numbered_frames_may_be_stacks_and_planes_may_have_channels(tmp_path):
    values = noise(2, 5, 8, 9)
    frames = write_planes(tmp_path / "a", values, ["t000.tif", "t001.tif"])
    assert open_image(frames).info.shape == (2, 5, 8, 9)
    assert_reads_as(frames, values)
    options = {"ome": True, "metadata": {"axes": "CYX"}}
    assert_reads_as(write_planes(tmp_path / "b", values.swapaxes(0, 1), **options), values)


@pytest.mark.parametrize("suffix", ["png", "bmp"])
@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
def test_pictures_read_as_pillow_reads_them(tmp_path, suffix, mode):
    expected = []
    for z, plane in enumerate(noise(3, 9, 13, 3, dtype="uint8") * 2):
        Image.fromarray(plane).convert(mode).save(tmp_path / f"z{z}.{suffix}")
        with Image.open(tmp_path / f"z{z}.{suffix}") as picture:
            expected.append(np.atleast_3d(picture).copy())
            colours = np.asarray(picture.convert("RGB"))
    assert_reads_as(tmp_path, np.moveaxis(expected, -1, 0))
    if mode == "P":
        last = read_whole(tmp_path / f"z2.{suffix}")
        np.testing.assert_array_equal(last.palette[last.pixels.squeeze()], colours)
    cut(tmp_path / f"z1.{suffix}", 0.9)
    with pytest.raises(VolprocError, match=f"z1.{suffix}"):
        read_whole(tmp_path)


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_png_keeps_sixteen_bits(tmp_path, samples):
    values = noise(8, 9, samples) * 500
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    assert_reads_as(tmp_path / "a.png", np.moveaxis(values, -1, 0))


def write_lavision(folder, values):
    """(tile, c, z, y, x), with the XML in the very first file alone."""

    def name(tile, c, z):
        return f"13-18-44_n_UltraII[00 x {tile:02}]_C{c:02}_xyz-Table Z{z:04}.ome.tif"

    files = {(c, z): name(0, c, z) for c, z in np.ndindex(values.shape[1:3])}
    sizes = 'PhysicalSizeX="1.5" PhysicalSizeY="1.5" PhysicalSizeZ="-4"'
    xml = ome_xml(values.shape[1:], files, sizes, ("Ex 488", "Ex 640"))
    for place in np.ndindex(values.shape[:3]):
        description = None if any(place) else xml
        write_stack(folder / name(*place), values[place], description=description, metadata=None)
    return name


def test_lavision_planes(tmp_path, monkeypatch):
    values = noise(1, 2, 12, 8, 9)
    name = write_lavision(tmp_path, values)
    opened, real = [], tifffile.TiffFile
    monkeypatch.setattr(tifffile, "TiffFile", lambda p, **k: opened.append(p) or real(p, **k))
    np.testing.assert_array_equal(read_whole(tmp_path).pixels[:, 0], values[0])
    assert len(opened) < 2 * 24
    for source in (tmp_path, tmp_path / name(0, 0, 0), tmp_path / name(0, 1, 5)):
        info = open_image(source).info
        assert (info.channel_names, info.voxel_size_um) == (("Ex 488", "Ex 640"), (4, 1.5, 1.5))
    for c in range(2):
        (tmp_path / name(0, c, 11)).unlink()
    with pytest.raises(VolprocError, match=r"11 planes.*lists 12"):
        open_image(tmp_path)


def test_lavision_tiles_are_series(tmp_path):
    values = noise(3, 2, 2, 8, 9)
    write_lavision(tmp_path, values)
    assert len(list_series(tmp_path)) == 3 and find_members(tmp_path) is None
    with pytest.raises(VolprocError, match=r"3 series.*BigStitcher"):
        open_image(tmp_path)
    assert_reads_as(tmp_path, values[2], series=2)
    assert open_image(tmp_path, series=2).info.voxel_size_um == (4, 1.5, 1.5)


def test_a_tree_holds_stacks_plane_folders_and_series(tmp_path):
    stack = noise(5, 8, 9)
    for name in ("b/stack10.tif", "b/stack9.tif", "b/stack9_truth.tif", "out/x.tif", "b/.x/y.tif"):
        write_stack(tmp_path / name, stack)
    write_planes(tmp_path / "a10/planes", stack)
    write_planes(tmp_path / "a9", stack[:4], ["m1_z1.tif", "m1_z2.tif", "m2_z1.tif", "m2_z2.tif"])
    with tifffile.TiffWriter(tmp_path / "two.ome.tif") as tiff:
        for title in ("x/y", "z"):
            tiff.write(stack, metadata={"Name": title, "axes": "ZYX"})
    (tmp_path / "b/stack11.tif").write_bytes(b"damaged")
    np.save(tmp_path / "b/stack9.npy", stack)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    members = {m.name: m.source for m in find_members(tmp_path, exclude=[tmp_path / "out"])}
    assert list(members) == [
        *("a9/m1", "a9/m2", "a10/planes", "b/stack9_npy", "b/stack9_tif", "b/stack10"),
        *("b/stack11", "two/0_x_y", "two/1_z"),
    ]
    with pytest.raises(VolprocError, match=r"stack11\.tif"):
        open_image(members.pop("b/stack11"))
    assert_reads_as(members.pop("a9/m1"), stack[:2])
    assert_reads_as(members.pop("a9/m2"), stack[2:4])
    for source in members.values():
        assert_reads_as(source, stack)


def test_one_image_is_no_collection(tmp_path):
    planes = write_planes(tmp_path / "a", noise(3, 8, 9))
    stack = write_stack(tmp_path / "b/stack.tif", noise(5, 8, 9))
    for source in (planes, stack, stack.parent, noise(8, 9)):
        assert find_members(source) is None


def test_a_member_s_fingerprint_follows_its_files(tmp_path):
    for name in "ab":
        write_planes(tmp_path / name, noise(3, 8, 9))
    before = [member.fingerprint() for member in find_members(tmp_path)]
    write_stack(tmp_path / "b/z1.tif", noise(9, 9))
    after = [member.fingerprint() for member in find_members(tmp_path)]
    assert after[0] == before[0] and after[1] != before[1]
