import dask.array
import numpy as np
import pytest
import zarr
from references import assert_same_table, random_blobs, scipy_labels, scipy_table
from scipy import ndimage

import volproc

IMAGE = random_blobs((10, 40, 50), 3)


def smooth(block):
    return ndimage.uniform_filter(block.astype(np.int64) * 27, 3)


@pytest.mark.parametrize("kind", ["numpy", "dask", "zarr in memory", "zarr on disk", "volume"])
def test_every_kind_of_array_gives_the_same_labels(kind, tmp_path):
    source = {
        "numpy": lambda: np.asfortranarray(IMAGE),
        "dask": lambda: dask.array.from_array(IMAGE, chunks=(3, 11, 50)),
        "zarr in memory": lambda: zarr.create_array({}, data=IMAGE, chunks=(4, 9, 9)),
        "zarr on disk": lambda: zarr.create_array(tmp_path / "a", data=IMAGE, chunks=(4, 9, 9)),
        "volume": lambda: volproc.ingest(IMAGE, tmp_path / "a.ome.zarr"),
    }[kind]()
    assert np.array_equal(volproc.label(source).labels, scipy_labels(IMAGE > 0))


@pytest.mark.parametrize(
    "key",
    [3, -1, np.s_[..., 7], np.s_[2:9:3, ::-2], np.s_[5:2], np.s_[1, 2, 3], np.s_[8:1:-3, ..., 4:]],
    ids=str,
)
def test_a_volume_slices_like_an_array(key):
    assert np.array_equal(volproc.open(IMAGE)[key], IMAGE[key])


def test_a_store_opens_with_its_results(tmp_path):
    made = volproc.label(IMAGE, tmp_path / "s.ome.zarr", name="lumps")
    volume = volproc.open(tmp_path / "s.ome.zarr")
    assert np.array_equal(volume.to_dask().compute(), IMAGE)
    assert volume.results["lumps"].table.equals(made.table)


def test_map_blocks_equals_one_call_on_the_whole_volume():
    image = (IMAGE * 1000).astype(np.int16)
    assert np.array_equal(
        volproc.map_blocks(smooth, image, halo=1, block=(4, 16, 24)), smooth(image)
    )
    assert not np.array_equal(volproc.map_blocks(smooth, image, block=(4, 16, 24)), smooth(image))


def test_map_blocks_notices_another_function(tmp_path):
    volproc.map_blocks(lambda block: block + 1, IMAGE, tmp_path / "m.zarr")
    with pytest.raises(volproc.VolprocError, match="--overwrite"):
        volproc.map_blocks(lambda block: block + 2, IMAGE, tmp_path / "m.zarr")
    again = volproc.map_blocks(lambda block: block + 2, IMAGE, tmp_path / "m.zarr", overwrite=True)
    assert np.array_equal(again, IMAGE + 2)


def test_map_blocks_never_writes_over_its_source(tmp_path):
    volproc.ingest(IMAGE, tmp_path / "a.zarr")
    with pytest.raises(volproc.VolprocError, match="never changed"):
        volproc.map_blocks(np.abs, tmp_path / "a.zarr", tmp_path / "a.zarr", overwrite=True)


def test_map_blocks_refuses_a_function_that_changes_the_shape():
    with pytest.raises(volproc.VolprocError, match="same shape"):
        volproc.map_blocks(lambda block: block[1:], IMAGE)


def test_measure_keeps_the_ids_of_another_tool():
    labels = scipy_labels(IMAGE > 0)
    table = volproc.measure(labels * 5, IMAGE, block=(3, 16, 16))
    expected = scipy_table(labels, IMAGE)
    assert_same_table(table, expected.assign(label=expected.label * 5))


def test_measure_of_nothing():
    assert len(volproc.measure(np.zeros((2, 3, 4), int), np.ones((2, 3, 4)))) == 0


def test_bench_times_each_stage_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("volproc.api.bench._PIECE", (16, 128, 128))
    found = volproc.bench(tmp_path, workers=1)
    assert found["voxels"] == 4 * 16 * 128 * 128
    assert {"ingest", "predict", "predict --exact"} < set(found["stages"])
    assert not list(tmp_path.iterdir())


def test_a_misspelt_option_suggests_the_right_one():
    with pytest.raises(volproc.VolprocError, match="Did you mean 'workers'"):
        volproc.label(IMAGE, worker=2)


@pytest.mark.parametrize(
    ("call", "meant"),
    [
        (lambda: volproc.run("blebs", IMAGE, chanel=0), "channel"),
        (lambda: volproc.ingest(IMAGE, "a", voxel_size=(1, 1, 1)), "voxel_size_um"),
        (lambda: volproc.train("blebs", "a", "b", minute=1), "minutes"),
    ],
)
def test_a_misspelt_keyword_suggests_the_right_one(call, meant):
    with pytest.raises(volproc.VolprocError, match=f"Did you mean '{meant}'"):
        call()


def test_a_store_of_results_for_a_bare_array_opens_without_naming_its_axes_again(tmp_path):
    array = zarr.create_array(tmp_path / "bare.zarr", data=np.stack([IMAGE, IMAGE], axis=-1))
    store = tmp_path / "results.zarr"
    first = volproc.label(array, store, axes="ZYXC", channel=1)
    assert volproc.info(store)["shape"] == [2, *IMAGE.shape]
    assert volproc.label(store, channel=0, name="other").count == first.count
    assert list(volproc.open(store).results) == ["objects", "other"]
