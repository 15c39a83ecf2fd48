"""Files that release 0.1.0 wrote. Never make them again: every later release must open them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import volproc
from volproc.cli import main

SAMPLES = Path(__file__).with_name("format_v1")
CENTROIDS = [[3.5, 13.5, 13.5], [4.5, 45.5, 35.5]]


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(SAMPLES / "store.ome.zarr", tmp_path / "store.ome.zarr")


def test_the_store_opens_whole(store):
    volume = volproc.open(store)
    assert (volume.shape, volume.voxel_size_um) == ((8, 64, 64), (2, 1, 1))
    assert np.count_nonzero(volume[...] == 200) == 14 * 12 * 12
    result = volume.results["blebs"]
    np.testing.assert_allclose(result.table[["z", "y", "x"]], CENTROIDS, atol=0.6)
    assert np.bincount(result.labels[...].ravel())[1:].tolist() == result.table.voxels.tolist()
    assert result.rejected.reason.tolist() == ["min_planes"]
    assert main(["verify", str(store)]) == 0


def test_the_model_gives_the_stored_result(store):
    again = volproc.run(
        "blebs", store, model=SAMPLES / "model.safetensors", name="again", exact=True
    )
    assert np.array_equal(again.labels, volproc.open(store).results["blebs"].labels)


def test_a_newer_store_is_refused(store):
    record = store / "volproc/blebs/result.json"
    record.write_text(record.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(volproc.VolprocError, match="newer volproc"):
        _ = volproc.open(store).results
