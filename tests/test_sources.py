import shutil
import subprocess
import sys
from pathlib import Path

import dask.array
import numpy as np
import pytest
import zarr
from format_files import assert_reads_as, cut, list_series, noise, read_in_blocks

from volproc import VolprocError
from volproc.io.sources import open_image

# Written by Zeiss's pylibCZIrw. Their three planes are uncompressed, zstd0 and zstd1.
CZI_FOLDER = Path(__file__).parent / "data"


def czi_pattern(*shape):
    return (np.arange(np.prod(shape)) * 37 % 4001).reshape(shape)


@pytest.mark.parametrize("kind", ["numpy", "dask", "zarr", "zarr in memory", "npy", "fortran npy"])
def test_arrays(tmp_path, kind):
    values = noise(5, 2, 8, 9, dtype=">u2")
    if "npy" in kind:
        source = tmp_path / "a.npy"
        np.save(source, np.asfortranarray(values) if "fortran" in kind else values)
    elif "zarr" in kind:
        store = tmp_path / "a.zarr" if kind == "zarr" else {}
        source = zarr.create_array(store, data=values, chunks=(2, 1, 4, 4))
    else:
        source = dask.array.from_array(values, 3) if kind == "dask" else values
    assert_reads_as(source, values.swapaxes(0, 1), axes="ZCYX")
    with pytest.raises(VolprocError, match="--axes"):
        open_image(source)


def test_an_array_s_fingerprint_follows_its_values():
    a, b, c = (open_image(noise(2, 8, 9, seed=seed)).fingerprint() for seed in (0, 0, 1))
    assert a == b != c


def test_what_is_no_image_is_refused(tmp_path):
    (tmp_path / "a.docx").write_text("text")
    np.save(tmp_path / "objects.npy", np.array([[{}]], object))
    (tmp_path / "empty").mkdir()
    for source, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path / "a.docx", "not in a known image format"),
        (tmp_path / "objects.npy", r"objects\.npy"),
        (tmp_path / "empty", "holds no images"),
        (np.zeros((2, 2), complex), "not intensities"),
        (np.zeros(5), "--axes"),
        (np.zeros((0, 5, 5)), "empty"),
        (7, "Cannot read"),
    ]:
        with pytest.raises(VolprocError, match=message):
            open_image(source)


def test_opening_zarr_loads_no_other_reader(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=noise(8, 9))
    script = (
        "import sys, volproc; volproc.info(sys.argv[1]);"
        "print({'tifffile', 'PIL', 'h5py', 'zarr', 'torch', 'pandas'} & set(sys.modules))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.zarr"], text=True)
    assert loaded.strip() == "set()"


def test_a_missing_reader_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "czifile", None)
    with pytest.raises(VolprocError, match=r"pip install '\.\[zeiss\]'"):
        open_image(CZI_FOLDER / "colour.czi")


def test_czi_tiles_compression_and_colour():
    tiles = CZI_FOLDER / "two_tiles.czi"
    assert list_series(tiles) == ["tile 0", "tile 1"]
    for tile, values in enumerate(czi_pattern(2, 2, 3, 9, 11)):
        assert_reads_as(tiles, values, series=tile)
    info = open_image(tiles, series=0).info
    assert (info.voxel_size_um, info.channel_names) == ((2, 0.25, 0.5), ("DAPI", "GFP"))
    colour = czi_pattern(3, 9, 11, 3).astype(np.uint8)
    assert_reads_as(CZI_FOLDER / "colour.czi", np.moveaxis(colour, -1, 0))


@pytest.mark.parametrize("compression", ["none", "gzip", "shuffled gzip", "lz4"])
def test_imaris_is_cropped_to_its_stated_size(tmp_path, compression):
    import h5py
    import hdf5plugin

    def annotate(node, **attributes):
        for key, value in attributes.items():
            node.attrs[key] = np.frombuffer(str(value).encode(), "S1")

    filters = {
        "none": {},
        "gzip": {"compression": "gzip"},
        "shuffled gzip": {"compression": "gzip", "shuffle": True},
        "lz4": hdf5plugin.LZ4(),
    }[compression]
    values = noise(2, 5, 9, 11)
    values[:, 4:] = 0  # these chunks are never written
    with h5py.File(tmp_path / "a.ims", "w") as file:
        for c, channel in enumerate(values):
            group = file.create_group(f"DataSet/ResolutionLevel 0/TimePoint 0/Channel {c}")
            data = group.create_dataset("Data", (8, 16, 16), "u2", chunks=(4, 8, 8), **filters)
            data[:4, :9, :11] = channel[:4]
            annotate(group, ImageSizeX=11, ImageSizeY=9, ImageSizeZ=5)
            annotate(file.create_group(f"DataSetInfo/Channel {c}"), Name=f"dye {c}")
        extents = {"ExtMin0": 100, "ExtMax0": 5600, "ExtMax1": 4500, "ExtMax2": -10000}
        annotate(file.create_group("DataSetInfo/Image"), Unit="nm", **extents)
    assert_reads_as(tmp_path / "a.ims", values)
    info = open_image(tmp_path / "a.ims").info
    assert (info.voxel_size_um, info.channel_names) == ((2, 0.5, 0.5), ("dye 0", "dye 1"))


def test_imaris_names_a_missing_external_file(real_data, tmp_path):
    ignore = shutil.ignore_patterns("*T00001.h5")
    shutil.copytree(real_data / "formats/imaris/volume", tmp_path / "copy", ignore=ignore)
    with pytest.raises(VolprocError, match=r"T00001\.h5 is missing"):
        open_image(tmp_path / "copy/volume.ims")


def test_leica_and_nikon_regions_equal_their_readers(real_data):
    import liffile
    import nd2

    lif, nikon = (next(real_data.glob(f"formats/*/*.{suffix}")) for suffix in ("lif", "nd2"))
    tile = liffile.imread(lif)[:, 2].transpose(2, 0, 1, 3, 4)
    assert_reads_as(lif, tile, series=2, block=(1, 2, 50, 30))
    assert_reads_as(nikon, nd2.imread(nikon), block=(1, 7, 100, 70))


@pytest.mark.parametrize("suffix", ["lif", "nd2", "czi", "ims"])
@pytest.mark.parametrize("keep", [0, 0.01, 0.5, 0.8])
def test_truncated_vendor_files_are_refused(real_data, tmp_path, suffix, keep):
    path = tmp_path / f"short.{suffix}"
    shutil.copyfile(next(real_data.glob(f"formats/**/*.{suffix}")), path)
    cut(path, keep)
    with pytest.raises(VolprocError, match=f"short.{suffix}"):
        for series in range(len(list_series(path))):
            read_in_blocks(path, (9, 999, 999, 999), series=series)
