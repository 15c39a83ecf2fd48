import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from format_files import (
    assert_reads_as,
    cut,
    list_series,
    noise,
    ome_xml,
    read_in_blocks,
    write_stack,
)

from volproc import VolprocError
from volproc.grid import BlockGrid, Box
from volproc.io import raw
from volproc.io.sources import open_image, read_whole

LAYOUTS = [
    {},
    {"metadata": None},
    {"bigtiff": True, "byteorder": ">"},
    {"imagej": True, "metadata": {"axes": "ZYX"}, "byteorder": ">"},
    {"imagej": True, "metadata": {"axes": "ZYX"}, "truncate": True},  # as stacks over 4 GB are
    {"ome": True, "metadata": {"axes": "ZYX"}, "rowsperstrip": 1},
    {"compression": "lzw", "rowsperstrip": 4, "predictor": True, "byteorder": ">"},
    {"compression": "packbits", "metadata": None},
    {"compression": "zstd", "tile": (16, 16), "ome": True, "metadata": {"axes": "ZYX"}},
    {"tile": (16, 16)},
    {"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"},
    {"bitspersample": 12},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_gives_the_pixels(tmp_path, layout):
    values = noise(5, 19, 35)
    path = write_stack(tmp_path / "a.tif", values, **layout)
    assert open_image(path).info.axes == "ZYX"
    assert_reads_as(path, values)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("keep", [0, 0.002, 0.3, 0.7])
def test_a_truncated_stack_is_refused_on_opening(tmp_path, layout, keep):
    path = write_stack(tmp_path / "short.tif", noise(5, 60, 70), **layout)
    cut(path, keep)
    with pytest.raises(VolprocError, match=r"short\.tif"):
        open_image(path)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint32", "float16", "float32", "bool"])
@pytest.mark.parametrize("byteorder", "<>")
def test_types_come_in_native_order(tmp_path, dtype, byteorder):
    values = (noise(2, 9, 8, dtype="int16") - 60).astype(dtype)
    if values.dtype.kind == "f":
        values[0, 0, 0] = np.nan
    path = write_stack(tmp_path / "a.tif", values, byteorder=byteorder)
    assert open_image(path).info.dtype.isnative
    assert_reads_as(path, values)


@pytest.mark.parametrize("planes", [3, 4])
def test_three_planes_are_not_colour(tmp_path, planes):
    info = open_image(write_stack(tmp_path / "a.tif", noise(planes, 8, 9, dtype="uint8"))).info
    assert (info.axes, info.shape, info.rgb) == ("ZYX", (1, planes, 8, 9), False)


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("layout", [{}, {"compression": "zlib"}, {"ome": True}], ids=str)
def test_colour_is_three_channels(tmp_path, planarconfig, layout):
    values = noise(3, 5, 8, 9, dtype="uint8")
    axes, place = ("ZYXS", 3) if planarconfig == "contig" else ("ZSYX", 1)
    options = {"photometric": "rgb", "planarconfig": planarconfig, "metadata": {"axes": axes}}
    path = write_stack(tmp_path / "a.tif", np.moveaxis(values, 0, place), **options, **layout)
    assert open_image(path).info.channel_names == ("red", "green", "blue")
    assert_reads_as(path, values)


@pytest.mark.parametrize(
    ("kind", "axes"), [("imagej", "TZCYX"), ("ome", "ZCTYX"), ("ome", "CTZYX")]
)
def test_hyperstacks_keep_their_axes(tmp_path, kind, axes):
    values = noise(2, 3, 4, 8, 9)
    stored = values.transpose(["CTZYX".index(axis) for axis in axes])
    path = write_stack(tmp_path / "a.tif", stored, metadata={"axes": axes}, **{kind: True})
    assert_reads_as(path, values)


@pytest.mark.skipif(sys.platform == "win32", reason="the file would not be sparse")
def test_an_imagej_stack_over_four_gigabytes_has_every_plane(tmp_path):
    options = {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}, "byteorder": ">"}
    stack = tifffile.memmap(tmp_path / "a.tif", shape=(600, 2048, 2048), dtype=">u2", **options)
    stack[-1, -1, -3:] = 1, 2, 3
    stack.flush()
    image = open_image(tmp_path / "a.tif")
    assert image.info.shape == (1, 600, 2048, 2048)
    assert image.read(Box((0, 599, 2047, 2045), image.info.shape), 0).ravel().tolist() == [1, 2, 3]


def test_unnamed_axes_must_be_named(tmp_path):
    values = noise(5, 2, 8, 9)
    path = write_stack(tmp_path / "a.tif", values)
    with pytest.raises(VolprocError, match="--axes"):
        open_image(path)
    for wrong in ("ZYX", "ZZYX", "ZCYQ"):
        with pytest.raises(VolprocError, match="does not fit"):
            open_image(path, axes=wrong)
    assert_reads_as(path, values.swapaxes(0, 1), axes="zcyx")


def test_planes_that_are_really_times_lose_their_spacing(tmp_path):
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 3}
    path = write_stack(tmp_path / "a.tif", noise(5, 8, 9), imagej=True, metadata=metadata)
    info = open_image(path, axes="TYX").info
    assert (info.shape, info.voxel_size_um) == ((5, 1, 8, 9), (None, 1, 1))
    assert open_image(path, voxel_size_um=(None, 2, 4)).info.voxel_size_um == (3, 2, 4)
    with pytest.raises(VolprocError, match="above 0"):
        open_image(path, voxel_size_um=(0, 1, 1))


@pytest.mark.parametrize(
    ("metadata", "per_unit", "expected"),
    [
        ({"unit": "nm", "spacing": 500}, 0.004, (0.5, 0.25, 0.25)),
        ({"unit": "mm", "spacing": 0.002}, 4000, (2, 0.25, 0.25)),
        ({"unit": "micron", "spacing": -2}, 4, (2, 0.25, 0.25)),
        ({"unit": "\\u00B5m", "zunit": "nm", "spacing": 300}, 4, (0.3, 0.25, 0.25)),
        ({"unit": "um"}, 4, (None, 0.25, 0.25)),
        ({"unit": "inch", "spacing": 1}, 72, (None, None, None)),
        ({"unit": "pixel", "spacing": 1}, 1, (None, None, None)),
    ],
)
def test_imagej_units(tmp_path, metadata, per_unit, expected):
    options = {"metadata": {"axes": "ZYX", **metadata}, "resolution": (per_unit, per_unit)}
    path = write_stack(tmp_path / "a.tif", noise(2, 8, 9), imagej=True, **options)
    assert open_image(path).info.voxel_size_um == pytest.approx(expected)


@pytest.mark.parametrize(
    ("per_unit", "unit", "expected"),
    [(72, "inch", None), (300, "inch", None), (1, "none", None), (20000, "centimeter", 0.5)],
)
def test_resolution_tags(tmp_path, per_unit, unit, expected):
    options = {"resolution": (per_unit, per_unit), "resolutionunit": unit}
    path = write_stack(tmp_path / "a.tif", noise(8, 9), **options)
    assert open_image(path).info.voxel_size_um == (None, expected, expected)


def test_a_palette_mask_gives_indices_and_colours(tmp_path):
    colours = np.zeros((3, 256), np.uint16)
    colours[0, 1] = 65535
    mask = noise(8, 9, dtype="uint8") % 2
    picture = read_whole(write_stack(tmp_path / "a.tif", mask, photometric=3, colormap=colours))
    np.testing.assert_array_equal(picture.pixels.squeeze(), mask)
    assert picture.palette[:2].tolist() == [[0, 0, 0], [255, 0, 0]]


def test_planes_written_one_by_one_are_a_stack(tmp_path):
    values = noise(5, 8, 9)
    for plane in values:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    assert_reads_as(tmp_path / "a.tif", values)


def test_a_page_of_another_size_is_not_read_as_the_rest(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for page in range(12):
            tiff.write(noise(7 if page == 4 else 8, 9), metadata=None)
    with pytest.raises(VolprocError, match="2 series"):
        open_image(tmp_path / "a.tif")


def test_series_are_chosen_and_pyramids_ignored(tmp_path):
    path, second = tmp_path / "a.ome.tif", noise(16, 18, seed=1)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(noise(5, 8, 9), metadata={"Name": "left", "axes": "ZYX"})
        tiff.write(second, subifds=1, metadata={"Name": "right"})
        tiff.write(second[::2, ::2], subfiletype=1)
    assert list_series(path) == ["left", "right"]
    with pytest.raises(VolprocError, match=r"1 \(right\).*--series"):
        open_image(path)
    with pytest.raises(VolprocError, match="no series 2"):
        open_image(path, series=2)
    assert_reads_as(path, second, series=1)
    assert_reads_as(path, second, series="right")


def write_ome_set(folder, values, holder):
    files = {(c, z): f"{'pq'[c]}{'uvw'[z]}.ome.tif" for c, z in np.ndindex(values.shape[:2])}
    xml = ome_xml(values.shape, files, 'PhysicalSizeX="250" PhysicalSizeXUnit="nm"')
    pointer = f'{xml[: xml.index("<Image")]}<BinaryOnly MetadataFile="{holder}" UUID="u"/></OME>'
    for place, name in files.items():
        description = xml if holder in (None, name) else pointer
        write_stack(folder / name, values[place], description=description, metadata=None)
    if holder == "set.companion.ome":
        (folder / holder).write_text(xml)


@pytest.mark.parametrize("holder", [None, "pu.ome.tif", "set.companion.ome"])
def test_a_multi_file_set_opens_from_any_part_and_needs_all(tmp_path, holder):
    values = noise(2, 3, 8, 9)
    write_ome_set(tmp_path, values, holder)
    for source in (tmp_path, tmp_path / "qv.ome.tif", tmp_path / (holder or "pu.ome.tif")):
        assert_reads_as(source, values)
        info = open_image(source).info
        assert (info.channel_names, info.voxel_size_um) == (("a", "b"), (None, None, 0.25))
    write_stack(tmp_path / "pw.ome.tif", noise(9, 9))
    with pytest.raises(VolprocError, match=r"pw\.ome\.tif"):
        open_image(tmp_path)
    (tmp_path / "pw.ome.tif").unlink()
    for source in (tmp_path, tmp_path / "qv.ome.tif"):
        with pytest.raises(VolprocError, match=r"pw\.ome\.tif is missing"):
            open_image(source)


def test_a_plane_that_the_xml_leaves_out_is_an_error(tmp_path):
    xml = ome_xml((1, 2, 8, 9), {(0, 0): "a.ome.tif"})
    with pytest.raises(VolprocError, match="lacks 1 of its 2 planes"):
        open_image(write_stack(tmp_path / "a.ome.tif", noise(8, 9), description=xml, metadata=None))


def test_a_renamed_ome_tiff_opens(tmp_path):
    xml, values = ome_xml((1, 1, 8, 9), {(0, 0): "old.ome.tif"}), noise(8, 9)
    assert_reads_as(write_stack(tmp_path / "b.tif", values, description=xml, metadata=None), values)


def test_blocks_of_whole_grains_decode_each_tile_once(tmp_path, monkeypatch):
    path = write_stack(tmp_path / "a.tif", noise(2, 40, 70), tile=(16, 32), compression="zlib")
    decoded, real = [], tifffile.TIFF.DECOMPRESSORS[8]
    counting = {8: lambda data, **options: decoded.append(data) or real(data, **options)}
    monkeypatch.setattr(tifffile.TIFF, "DECOMPRESSORS", counting)
    image = open_image(path)
    assert image.grain == (1, 1, 16, 32)
    for box in BlockGrid(image.info.shape, (1, 2, 32, 32)):
        image.read(box, 0)
    assert len(decoded) == len(set(decoded)) == 2 * 3 * 3


def test_threads_share_an_image(tmp_path):
    values = noise(16, 64, 64)
    image = open_image(write_stack(tmp_path / "a.tif", values, compression="zlib", rowsperstrip=4))
    with ThreadPoolExecutor(4) as pool:
        planes = pool.map(lambda z: image.read(Box.at((0, z, 0, 0), (1, 1, 64, 64)), 0), range(16))
    np.testing.assert_array_equal(np.concatenate(list(planes), axis=1)[0], values)


@pytest.mark.parametrize("limit", [2, 40, 400])
def test_a_file_may_be_mapped_in_pieces_of_any_size(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(raw, "_MAX_MAPPED_BYTES", limit)
    values = noise(3, 9, 11)
    path = write_stack(tmp_path / "a.tif", values, byteorder=">")
    np.testing.assert_array_equal(read_in_blocks(path)[0, 0], values)


def claim_size(path, side):
    data = bytearray(path.read_bytes())
    with tifffile.TiffFile(path) as tiff:
        for tag in (256, 257, 278):
            struct.pack_into("<I", data, tiff.pages[0].tags[tag].valueoffset, side)
    path.write_bytes(data)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_absurd_headers_are_refused_under_a_memory_cap(tmp_path):
    plane, bare = noise(8, 9), {"metadata": None}
    many = "ImageJ=1.54\nimages=2000000000\nslices=2000000000\n"
    endless = ome_xml((1, 2_000_000_000, 8, 9), {(0, 0): "x"})
    paths = [
        claim_size(write_stack(tmp_path / "a.tif", plane, **bare), 2_000_000_000),
        claim_size(write_stack(tmp_path / "b.tif", plane, compression="zlib", **bare), 200_000),
        claim_size(write_stack(tmp_path / "c.tif", plane, compression="zlib", **bare), 40_000),
        write_stack(tmp_path / "d.tif", plane, description=many, **bare),
        write_stack(tmp_path / "e.tif", plane, description=endless, **bare),
        write_stack(tmp_path / "f.tif", plane, description='{"shape": [999999999, 8, 9]}', **bare),
    ]
    script = """
import resource, sys
from volproc import VolprocError
from volproc.io.sources import open_image
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for path in sys.argv[1:]:
    try:
        print("opened", open_image(path).info.shape)
    except VolprocError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    for path, line in zip(paths, done.stdout.splitlines(), strict=True):
        assert path.name in line and "MemoryError" not in line and "allocate" not in line
