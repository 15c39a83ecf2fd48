import numpy as np
import pytest
import tifffile
import torch
from marking import grainy, load, rectangle, save_zip

import volproc
from volproc import VolprocError
from volproc.cli import main
from volproc.io.image import Channel
from volproc.io.rois import read_outlines
from volproc.io.sources import open_image
from volproc.models.blebnet import BlebModel
from volproc.models.file import Model, ModelCard
from volproc.models.weights import weights_of
from volproc.ops.intensity import survey_tissue


@pytest.fixture(scope="module")
def volume():
    """Tissue in planes 20 to 39 of 60, with a bright square in it."""
    volume = grainy(60, 96, 130) // 50
    volume[20:40] += grainy(20, 96, 130)
    volume[20:40, 30:60, 40:70] += 3000
    return volume


def bright_finder(voxel_size_um=(None, None, None)):
    """A BlebNet that smooths, and then marks what is bright."""
    model = BlebModel(scout_widths=None)
    with torch.no_grad():
        for layer in [*model.network.down, *model.network.up]:
            layer.weight.fill_(1 / layer.weight[0].numel())
            layer.bias.zero_()
        model.network.head.weight[0], model.network.head.weight[1] = 0, 10
        model.network.head.bias.copy_(torch.tensor([6.0, 0.0]))
    card = ModelCard("blebs", {"scout_widths": None}, voxel_size_um=voxel_size_um)
    return Model(card, weights_of(model))


def test_planes_are_spread_over_the_tissue_and_train_as_their_volume_would(tmp_path, volume):
    made = volproc.sample(volume, tmp_path, planes=4, voxel_size_um=(2, 0.5, 0.5))
    assert np.abs(np.array(made["planes"]) - [22, 27, 32, 37]).max() <= 1
    for z in made["planes"]:
        save_zip(tmp_path / f"volume_z{z:04}.zip", [rectangle(5, 5, 9)])
    planes = load([tmp_path]).planes
    assert np.array_equal([plane.pixels for plane in planes], volume[made["planes"]])
    assert {plane.intensity for plane in planes} == {
        survey_tissue(Channel(open_image(volume))).intensity
    }
    assert {plane.voxel_size_um[1:] for plane in planes} == {(0.5, 0.5)}


def test_a_second_call_adds_planes_and_replaces_nothing(tmp_path, volume):
    tifffile.imwrite(tmp_path / "nerve.tif", volume)
    command = ["sample", str(tmp_path / "nerve.tif"), str(tmp_path / "planes"), "--planes", "3"]
    assert main(command) == 0
    first = sorted((tmp_path / "planes").iterdir())
    first[0].write_bytes(b"the user's work")
    assert main(command) == 0
    assert len(list((tmp_path / "planes").iterdir())) == 6
    assert first[0].read_bytes() == b"the user's work"
    with pytest.raises(VolprocError, match="--planes"):
        volproc.sample(volume, tmp_path, planes=0)


@pytest.mark.parametrize(("trained_um", "least_jaccard"), [(1.0, 1), (2.0, 0.9)])
def test_outlines_and_probabilities_agree_with_the_recipe(
    tmp_path, volume, trained_um, least_jaccard
):
    stack = volume[24:30]
    options = {"model": bright_finder((trained_um,) * 3), "voxel_size_um": (1, 1, 1)}
    result = volproc.run("blebs", stack, exact=True, parameters={"min_planes": 1}, **options)
    probabilities = volproc.predict(stack, **options)
    labelled = volproc.label(probabilities, threshold=0.5, rules="blebs")
    assert result.count == labelled.count == 1
    assert volproc.evaluate(labelled, result)["jaccard"] >= least_jaccard
    made = volproc.sample(stack, tmp_path, planes=2, **options)
    assert made["outlines"] == [1, 1]
    z = made["planes"][0]
    outlined = read_outlines(tmp_path / f"volume_z{z:04}.zip", stack.shape[1:]).labels(0)
    assert np.array_equal(outlined, labelled.labels[z])
    assert volproc.evaluate(result, tmp_path)["f1"] == 1


def test_the_images_of_a_folder_share_the_planes_and_channels_can_be_named(tmp_path):
    plane = np.random.default_rng(0).integers(1, 200, (2, 1, 40, 40), np.uint8)
    pixels = plane.repeat(6, axis=1)
    for name in ("m1/left", "m2/left"):
        store = tmp_path / f"stores/{name}.ome.zarr"
        with pytest.raises(VolprocError, match="has 2 channel"):
            volproc.ingest(pixels, store, axes="CZYX", channel_names=["CTB", "ctb"])
        assert volproc.ingest(pixels, store, axes="CZYX").channel_names == ()
        volproc.ingest(pixels, store, axes="CZYX", channel_names=["Iba1", "CTB"])
    made = volproc.sample(tmp_path / "stores", tmp_path / "planes", planes=3, channel="CTB")
    names = [f"{mouse}_left_z000{z}.tif" for mouse in ("m1", "m2") for z in (1, 4)]
    assert made["files"] == [str(tmp_path / "planes" / name) for name in names]
    assert np.array_equal(tifffile.imread(made["files"][3]), pixels[1, 4])
    volproc.ingest(pixels, tmp_path / "stores/m1_left.ome.zarr", axes="CZYX")
    with pytest.raises(VolprocError, match="would share file names"):
        volproc.sample(tmp_path / "stores", tmp_path / "planes", channel=0)
