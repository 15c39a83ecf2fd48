import json
import sys

import numpy as np
import pytest
import tifffile
import torch
import zarr
from distributed import Client
from scipy import ndimage
from torch import nn
from torch.nn import functional

import volproc
from volproc import VolprocError
from volproc.cli import main
from volproc.models.own_network import OwnNetwork


class UNet(nn.Module):
    def __init__(self, rank=2, inputs=1, outputs=1, pool=2, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        conv = {2: nn.Conv2d, 3: nn.Conv3d}[rank]
        self.pool, self.shrink = pool, {2: nn.MaxPool2d, 3: nn.MaxPool3d}[rank](pool)
        self.first = nn.Sequential(conv(inputs, 3, 3, padding=1), norm(3), nn.ReLU())
        self.deep = nn.Sequential(conv(3, 3, 3, padding=1), nn.Dropout(), nn.ReLU())
        self.last = conv(6, outputs, 3, padding=1)

    def forward(self, planes):
        fine = self.first(planes)
        coarse = functional.interpolate(self.deep(self.shrink(fine)), scale_factor=self.pool)
        return self.last(torch.cat([fine, coarse], 1))


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def whole(network, batch):
    with torch.no_grad():
        return network.eval()(torch.from_numpy(batch))


@pytest.mark.parametrize("pool", [1, 2, 3, 8])
def test_tiles_give_the_whole_planes_output(pool):
    network, volume = UNet(pool=pool), noise(2, 120, 168)
    predicted = volproc.predict(volume, model=network, tile=72)
    assert network.training and predicted.summary["seam_free"]
    np.testing.assert_allclose(
        predicted, whole(network, volume[:, None]).sigmoid()[:, 0], atol=1e-6
    )


def test_a_3d_network_with_channels_and_its_own_normalisation():
    network, volume = UNet(3, 2, 3, (1, 2, 2)), noise(3, 21, 40, 44) * 50 + 300
    options = {"axes": "CZYX", "channel": [2, 0], "tile": (12, 24, 24), "keep": [1, 2]}
    expected = whole(network, (volume[None, [2, 0]] - 300) / 50).softmax(1)[0, 1:]
    for normalise in (lambda tile: (tile - 300) / 50, "300,50"):
        predicted = volproc.predict(volume, model=network, normalise=normalise, **options)
        np.testing.assert_allclose(predicted, expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 7, 5), (1, 75, 101)])
def test_odd_shapes_and_networks_that_do_not_pad(shape):
    volume = noise(*shape)
    padded = np.pad(volume, [(0, 0), (0, 1), (0, 1)], "reflect")[:, None]
    predicted = volproc.predict(volume, model=UNet(), tile=32, activation="none")
    np.testing.assert_allclose(predicted, whole(UNet(), padded)[:, 0, :-1, :-1], atol=1e-6)
    valid = nn.Sequential(nn.Conv2d(1, 1, 3, dilation=3), nn.Sigmoid())
    padded = np.pad(volume, [(0, 0), (3, 3), (3, 3)], "reflect")[:, None]
    predicted = volproc.predict(volume, model=valid, tile=32)
    np.testing.assert_allclose(predicted, whole(valid, padded)[:, 0], atol=1e-6)


def test_an_unpadded_network_gets_sizes_that_its_pooling_divides():
    network = nn.Sequential(nn.Conv2d(1, 1, 3), nn.AvgPool2d(4), nn.Upsample(scale_factor=4))
    volume = noise(1, 80, 100)
    expected = whole(network, np.pad(volume, [(0, 0), (1, 1), (1, 1)], "reflect")[:, None])[:, 0]
    predicted = volproc.predict(volume, model=network, tile=40, activation="none")
    np.testing.assert_allclose(predicted, expected, atol=1e-6)


def test_the_halo_is_the_receptive_field_and_a_short_one_is_named():
    network = nn.Sequential(nn.Conv2d(1, 1, (3, 5), padding="same", dilation=(70, 2)), nn.ReLU())
    nn.init.constant_(network[0].bias, -1e6)  # dead, so that gradients would show nothing
    summary = volproc.predict(noise(40, 40), model=network, halo=4).summary
    assert summary["measured_halo"] == [70, 4] and not summary["seam_free"]
    assert "seams" in summary["notes"][0]


def test_instance_normalisation_is_blended_and_blocks_change_nothing(capsys):
    network = UNet(norm=nn.InstanceNorm2d)
    volume = np.tile(np.linspace(0, 1, 200, dtype=np.float32) ** 3, (2, 60, 1))
    blended = volproc.predict(volume, model=network, tile=48, halo=4, overlap=16)
    assert "cannot be seam-free: its InstanceNorm2d" in capsys.readouterr().err
    abutting = volproc.predict(volume, model=network, tile=48, halo=4)
    steps = [np.abs(np.diff(one[0, 40, 8:-8])).max() for one in (blended, abutting)]
    assert steps[0] < steps[1] / 4
    for block in [(2, 1, 1), (1, 30, 100)]:
        again = volproc.predict(volume, model=network, tile=48, halo=4, overlap=16, block=block)
        assert np.array_equal(again, blended)


def test_a_network_of_one_size_is_blended_with_weights_that_add_up():
    class Fixed(nn.Module):
        def forward(self, planes):
            return planes + torch.zeros(20, 30)

    volume = noise(1, 53, 67)
    predicted = volproc.predict(
        volume, model=Fixed(), dimensions=2, tile=(20, 30), activation="none"
    )
    assert predicted.summary["overlap"] == [5, 7]
    np.testing.assert_allclose(predicted, volume, atol=1e-5)


def test_resume_skips_finished_blocks_and_notices_other_weights(tmp_path, monkeypatch):
    network, volume, calls = UNet(), noise(8, 32, 32), []
    options = {"model": network, "block": (1, 32, 32), "workers": 1}
    compute = OwnNetwork.in_task

    def stopping(self, tile, device):
        calls.append(1)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return compute(self, tile, device)

    monkeypatch.setattr(OwnNetwork, "in_task", stopping)
    for store, changed in ((tmp_path / "same", False), (tmp_path / "changed", True)):
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            volproc.predict(volume, store, **options)
        network.last.bias.data += changed
        predicted = volproc.predict(volume, store, **options)
        assert len(calls) == 6 + (8 if changed else 3)
        np.testing.assert_allclose(
            predicted, whole(network, volume[:, None]).sigmoid()[:, 0], atol=1e-6
        )
    for change in ({"model": UNet()}, {"normalise": np.abs}):
        with pytest.raises(VolprocError, match="--overwrite"):
            volproc.predict(volume, store, **options | change)


def test_the_command_stores_what_label_reads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_smoothing.py").write_text(
        "import torch\ndef build():\n    return torch.nn.AvgPool3d(3, 1, 1)\n"
    )
    volume = noise(6, 150, 140)
    tifffile.imwrite("in.tif", volume)
    own = ["--model", "my_smoothing:build", "--dimensions", "3", "--normalise", "0.3,1"]
    assert main(["predict", "in.tif", "-o", "out.zarr", *own, "--json"]) == 0
    stored = zarr.open_group(json.loads(capsys.readouterr().out)["path"], mode="r")
    expected = 1 / (1 + np.exp(-ndimage.uniform_filter(volume - 0.3, 3, mode="constant")))
    np.testing.assert_allclose(stored["0"][:], expected, atol=1e-6)
    assert len(stored.attrs["ome"]["multiscales"][0]["datasets"]) == 2
    assert main(["label", "out.zarr", "--threshold", "0.5"]) == 0
    labels = ndimage.label(stored["0"][:] > 0.5, np.ones((3, 3, 3)))[0]
    assert np.array_equal(zarr.open_array("out.zarr/labels/objects/0", mode="r")[:], labels)
    assert volproc.evaluate("out.zarr", labels)["f1"] == 1


def test_a_users_zarr_array_on_their_own_client(tmp_path):
    volume = noise(4, 64, 64)
    array = zarr.create_array(tmp_path / "mine.zarr", data=volume, chunks=(2, 32, 32))
    network = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Sigmoid())
    alone = volproc.predict(array, model=network, tile=32, dtype="uint8")
    with Client(processes=False, n_workers=1, dashboard_address=None) as client:
        shared = volproc.predict(array, tmp_path / "out", model=network, tile=32, dtype="uint8")
        assert client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1] > 1
    assert np.array_equal(shared, alone)
    assert np.abs(shared[:] - 255 * whole(network, volume[:, None])[:, 0].numpy()).max() < 0.501


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "no_such_package:build"}, "Cannot import"),
        ({"model": "builtins:dict"}, "Return a torch.nn.Module"),
        ({"model": "weights.pt"}, "package:function"),
        ({"model": "starter", "halo": 3}, "its own --halo"),
        ({"model": UNet(inputs=2)}, "--channel"),
        ({"model": nn.Conv2d(1, 1, 2, 2)}, "same grid"),
        ({"model": nn.ReLU()}, "--dimensions"),
        ({"tile": 8}, "--tile of"),
        ({"tile": 10**6}, "too large"),
        ({"halo": (1, 2, 3)}, "one size"),
        ({"normalise": "5,0"}, "spread above 0"),
        ({"keep": 1}, "0 to 0"),
        ({"device": "cuda:99"}, "CUDA"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(VolprocError, match=message):
        volproc.predict(noise(2, 40, 40), tmp_path / "out", **{"model": UNet(), **options})
    assert not (tmp_path / "out").exists()
