import json

import numpy as np
import pytest
import zarr
from format_files import assert_reads_as, list_series, noise, write_planes, write_stack
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import block_reduce

import volproc
from volproc import VolprocError
from volproc.engine.compute import Compute
from volproc.io.collection import find_members
from volproc.io.sources import open_image
from volproc.kernels.downsample import halve
from volproc.ops.ingest import ingest_layout

VOXEL_UM = (2.0, 0.5, 0.5)


def ome_of(path):
    attributes = zarr.open_group(path, mode="r").attrs.asdict()
    return attributes.get("ome", attributes)


def levels_of(path):
    group = zarr.open_group(path, mode="r")
    return [group[level["path"]][...] for level in ome_of(path)["multiscales"][0]["datasets"]]


def mean_of(values, factors):
    """An odd last row is averaged with nothing but itself."""
    return block_reduce(values.astype(float), tuple(factors), np.nanmean, cval=np.nan)


@pytest.fixture(scope="module", params=["0.4", "0.5"])
def written(request, tmp_path_factory):
    """A store of two channels with odd sides, its image and its labels."""
    values = noise(2, 9, 261, 531)
    values[1, 2:7, 31:90, 301:400] += 900
    values[1, 8, -3:, -3:] += 900
    store = tmp_path_factory.mktemp("written") / "a.ome.zarr"
    volproc.ingest(values, store, axes="CZYX", voxel_size_um=VOXEL_UM, ngff=request.param)
    volproc.label(store, channel=1, threshold=500)
    return store, request.param, values, ndimage.label(values[1] > 500)[0]


def test_metadata_passes_the_strict_schemas(written, real_data):
    import jsonschema
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    store, version, *_ = written
    files = (real_data / "ngff-spec" / version / "schemas").glob("*.schema")
    schemas = {file.stem: json.loads(file.read_text()) for file in files}
    registry = Registry().with_resources(
        (schema["$id"], Resource(schema, DRAFT202012)) for schema in schemas.values()
    )
    labels = store / "labels/objects"
    for path, kind in [(store, "image"), (labels, "image"), (labels, "label")]:
        validator = jsonschema.Draft202012Validator(schemas[f"strict_{kind}"], registry=registry)
        validator.validate(zarr.open_group(path, mode="r").attrs.asdict())


def test_ome_zarr_models_accepts_it(written):
    from ome_zarr_models import v04, v05

    store, version, *_ = written
    models = v04 if version == "0.4" else v05
    assert models.Image.from_zarr(zarr.open_group(store, mode="r")).labels is not None
    models.ImageLabel.from_zarr(zarr.open_group(store / "labels/objects", mode="r"))


def test_other_readers_read_the_same(written):
    import ngff_zarr
    import tensorstore
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader

    store, version, values, labels = written
    image, _, label_image = (node.data for node in Reader(parse_url(store))())
    driver = "zarr" if version == "0.4" else "zarr3"
    for path, expected, lazy in [
        (store, values, image),
        (store / "labels/objects", labels[None], label_image),
    ]:
        levels = levels_of(path)
        np.testing.assert_array_equal(levels[0], expected)
        theirs = ngff_zarr.from_ngff_zarr(str(path)).images
        assert tuple(theirs[0].scale[axis] for axis in "zyx") == VOXEL_UM
        for i, level in enumerate(levels):
            stored = tensorstore.open({"driver": driver, "kvstore": f"file://{path}/{i}"}).result()
            for read in (lazy[i], theirs[i].data, stored.read().result()):
                np.testing.assert_array_equal(read, level)


def test_ngio_reads_the_table(written):
    import ngio

    container = ngio.open_ome_zarr_container(written[0], mode="r")
    table = container.get_feature_table("objects")
    assert table.reference_label == "objects"
    assert table.dataframe["voxels"].to_dict() == {1: 5 * 59 * 99, 2: 9}
    assert container.get_label("objects").get_as_numpy().max() == 2


def test_napari_layers_line_up_at_every_level(written):
    from napari_ome_zarr._reader import napari_get_reader

    *images, (labels, about, kind) = napari_get_reader(str(written[0]))(str(written[0]))
    image, image_about, image_kind = images[-1]
    assert (image_kind, kind) == ("image", "labels")
    assert list(about["scale"])[-3:] == list(image_about["scale"])[-3:] == list(VOXEL_UM)
    assert len(image) == len(labels) == 4
    for pixels, ids in zip(image, labels, strict=True):
        bright, ids = np.asarray(pixels)[-1] > 500, np.asarray(ids).squeeze()
        assert bright.shape == ids.shape and set(np.unique(ids)) <= {0, 1, 2}
        centres = (
            ndimage.center_of_mass(bright[:, :, : -ids.shape[2] // 9]),
            ndimage.center_of_mass(ids == 1),
        )
        np.testing.assert_allclose(*centres, atol=1)


def test_levels_are_centred_means_of_the_finer_axes_first(written):
    store = written[0]
    steps = [(1, 1, 1, 1), (1, 1, 2, 2), (1, 1, 4, 4), (1, 2, 8, 8)]
    for path in (store, store / "labels/objects"):
        datasets = ome_of(path)["multiscales"][0]["datasets"]
        for dataset, step in zip(datasets, np.array(steps), strict=True):
            scale, shift = dataset["coordinateTransformations"]
            assert scale["scale"] == list(step * (1, *VOXEL_UM))
            assert shift["translation"] == list((step - 1) * (1, *VOXEL_UM) / 2)
    levels = levels_of(store)
    for i in range(1, 4):
        mean = mean_of(levels[i - 1], np.floor_divide(steps[i], steps[i - 1]))
        np.testing.assert_array_equal(levels[i], np.floor(mean + 0.5))


def test_display_settings_follow_the_data(written):
    dim, bright = ome_of(written[0])["omero"]["channels"]
    assert dim["color"] != bright["color"]
    assert 100 < dim["window"]["end"] < 120 and 1000 < bright["window"]["end"] < 1020


def test_versions_have_their_own_layouts(written):
    store, version, *_ = written
    metadata = zarr.open_array(store / "0", mode="r").metadata
    if version == "0.4":
        assert (metadata.zarr_format, metadata.dimension_separator) == (2, "/")
        assert not list(store.rglob("zarr.json"))
    else:
        assert metadata.dimension_names == ("c", "z", "y", "x") and metadata.shards


@given(
    shape=st.tuples(*[st.integers(1, 7)] * 3),
    factors=st.tuples(*[st.integers(1, 2)] * 3),
    dtype=st.sampled_from(["uint8", "uint16", "int16", "float32"]),
)
def test_halving_is_the_rounded_mean(shape, factors, dtype):
    values = np.random.default_rng(0).integers(0, 2**16, (1, *shape)).astype(dtype)
    mean = mean_of(values, (1, *factors))
    expected = mean if dtype == "float32" else np.floor(mean + 0.5)
    np.testing.assert_array_equal(halve(values, (1, *factors)), expected)


def test_every_real_file_ingests_as_its_own_reader_reads_it(real_data, tmp_path):
    for number, entry in enumerate(json.loads((real_data / "expected.json").read_text())):
        source, sizes = (
            real_data / entry["path"],
            dict(zip(entry["axes"], entry["shape"], strict=True)),
        )
        parts = sizes.pop("M", 0) or sizes.pop("R", 0)
        assert not parts or parts == len(list_series(source))
        sums = 0
        for series in range(parts) if parts else [entry.get("series")]:
            store = tmp_path / f"{number}-{series}.zarr"
            volproc.ingest(source, store, series=series)
            values, axes = levels_of(store)[0], ome_of(store)["multiscales"][0]["axes"]
            names = [axis["name"].upper() for axis in axes]
            assert dict(zip(names, values.shape, strict=True)) == {
                axis.replace("S", "C"): size for axis, size in sizes.items()
            }
            assert values.dtype == entry["dtype"]
            others = tuple(i for i, name in enumerate(names) if name != "C")
            sums += np.atleast_1d(values.sum(others, dtype=np.int64))
            stored = volproc.info(store)
            assert stored["voxel_size_um"] == pytest.approx(entry.get("voxel_size_um", {}))
            assert stored["channel_names"] == entry.get("channel_names", stored["channel_names"])
        assert sums.sum() == entry["sum"], entry["path"]
        assert sums.tolist() == entry.get("sum_per_channel", sums.tolist())


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", ">i2", "uint64"])
def test_any_type_and_block_give_the_same_pyramid(tmp_path, ngff, dtype):
    values = noise(5, 140, 150, dtype=dtype)
    source = zarr.create_array(tmp_path / "in.zarr", data=values, chunks=(2, 50, 50))
    store = tmp_path / "a.zarr"
    volproc.ingest(source, store, ngff=ngff, block=(3, 75, 75))
    expected = levels_of(store)
    np.testing.assert_array_equal(expected[0], values)
    volproc.ingest(source, store, overwrite=True)
    np.testing.assert_equal(levels_of(store), expected)


def test_the_codec_suits_the_pixels(tmp_path):
    rng = np.random.default_rng(0)
    for values, codec in [
        (rng.integers(0, 4096, (4, 2048, 2048), np.uint16), "lz4"),
        (rng.integers(4095, 4097, (4, 2048, 2048), np.uint16), "zstd"),  # every bit flips
    ]:
        volproc.ingest(values, tmp_path / codec)
        stored = zarr.open_array(tmp_path / codec / "0", mode="r")
        assert stored.compressors[0].to_dict()["configuration"]["cname"] == codec
        np.testing.assert_array_equal(stored, values)


@pytest.mark.parametrize(
    ("grain", "most_mb"),
    [
        ((1, 1, 1, 1), 70),
        ((1, 1, 3, 20000), 270),
        ((1, 1, 240, 240), 270),
        ((1, 1, 20000, 20000), 810),
    ],
)
def test_blocks_are_whole_grains_and_stay_small_on_huge_planes(grain, most_mb):
    image = open_image(np.broadcast_to(np.uint16(0), (500, 20000, 20000)))
    image.grain = grain
    block, shard, chunk = ingest_layout(image, Compute())
    assert np.prod(block) * 2 <= most_mb * 1e6
    assert not np.any(np.mod(block, shard)) and not np.any(np.mod(shard, chunk))
    assert all(b % g == 0 or b >= 20000 for b, g in zip(block, grain, strict=True))


def foreign_store(path, values, levels, axes, **array_options):
    group = zarr.open_group(path, mode="w", zarr_format=2)
    for i, level in enumerate(levels):
        group.create_array(level, data=values[..., :: 2**i, :: 2**i], **array_options)
    datasets = [
        {"path": level, "coordinateTransformations": [{"type": "scale", "scale": [3, 2**i, 2**i]}]}
        for i, level in enumerate(levels)
    ]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    group.attrs["omero"] = {"channels": [{"window": {"end": float("nan")}}]}
    return path


def test_other_writers_levels_units_and_codecs(tmp_path):
    import numcodecs

    values = noise(3, 20, 30)
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "ZYX"]
    codecs = {
        "filters": numcodecs.Delta("<u2"),
        "compressors": numcodecs.LZ4(),
        "chunks": (2, 8, 8),
    }
    store = foreign_store(tmp_path / "a.zarr", values, ["full/image", "s1"], axes, **codecs)
    assert_reads_as(store, values)
    assert open_image(store).info.voxel_size_um == (0.003, 0.001, 0.001)
    volproc.label(store, threshold=100)
    assert [x.shape for x in levels_of(store / "labels/objects")] == [(3, 20, 30), (3, 10, 15)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [10**9] * 3}, "claims to hold"),
        ({"shape": [10**4] * 3, "chunks": [10**4] * 3}, "pieces of over"),
        ({"filters": [{"id": "pickle"}]}, "pickle"),
        ({"compressor": {"id": "unheard-of"}}, "unheard-of"),
        ({"dtype": "<U4"}, r"a\.zarr"),
    ],
)
def test_unusable_zarr_is_refused_before_writing(tmp_path, change, message):
    zarr.create_array(tmp_path / "a.zarr", data=noise(2, 8, 9), zarr_format=2)
    file = tmp_path / "a.zarr/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(VolprocError, match=message):
        volproc.ingest(tmp_path / "a.zarr", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damage_found_midway_leaves_no_image_and_the_rerun_finishes(tmp_path):
    values = noise(4, 40, 50)
    plane = write_planes(tmp_path / "in", values, compression="zlib") / "z3.tif"
    good = plane.read_bytes()
    plane.write_bytes(good[:-500] + bytes(500))
    with pytest.raises(VolprocError, match=r"z3\.tif"):
        volproc.ingest(tmp_path / "in", tmp_path / "a.zarr", block=(1, 40, 50))
    assert "multiscales" not in ome_of(tmp_path / "a.zarr")
    with pytest.raises(VolprocError, match="not finished"):
        volproc.info(tmp_path / "a.zarr")
    plane.write_bytes(good)
    np.testing.assert_array_equal(volproc.ingest(tmp_path / "in", tmp_path / "a.zarr"), values)


def test_a_truncated_shard_is_rewritten_and_empty_blocks_cost_nothing(tmp_path):
    values, store = noise(4, 40, 50), tmp_path / "a.zarr"
    values[2:] = 0
    volproc.ingest(values, store, block=(2, 40, 50))
    [shard] = (path for path in (store / "0/c").rglob("*") if path.is_file())
    shard.write_bytes(shard.read_bytes()[:100])
    np.testing.assert_array_equal(volproc.ingest(values, store, block=(2, 40, 50)), values)


def test_a_new_image_needs_overwrite_and_withdraws_the_old_results(tmp_path):
    store = tmp_path / "a.zarr"
    volproc.label(noise(2, 8, 9), store, threshold=100)
    other = noise(3, 8, 9, seed=1)
    with pytest.raises(VolprocError, match="--overwrite"):
        volproc.ingest(other, store)
    with pytest.raises(VolprocError, match="new store"):
        volproc.ingest(other, store, ngff="0.4", overwrite=True)
    volproc.ingest(other, store, overwrite=True)
    found = volproc.info(store)
    assert (found["labels"], found["tables"], found["results"]) == ([], [], {})
    expected = ndimage.label(other > 100, np.ones((3, 3, 3)))[0]
    np.testing.assert_array_equal(volproc.label(store, threshold=100).labels, expected)


def test_copies_inside_a_tree_are_not_more_sources(tmp_path):
    for name in "ab":
        write_stack(tmp_path / f"{name}.tif", noise(2, 8, 9))
    volproc.ingest(tmp_path, tmp_path / "stores")
    for tree in (tmp_path, tmp_path / "stores"):
        assert [member.name for member in find_members(tree)] == ["a", "b"]
