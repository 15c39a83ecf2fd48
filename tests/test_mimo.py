import numpy as np
import pytest
import torch

from volproc.errors import VolprocError
from volproc.grid import BlockGrid
from volproc.models.mimo import MimoUNet
from volproc.models.mimo_inference import WindowedNetwork
from volproc.training.crops import Example, sample_crops


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.mark.parametrize(("planes", "count"), [((1, 1), 7_759_521), ((5, 6), 7_760_838)])
def test_the_papers_parameter_counts(planes, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in MimoUNet(*planes).parameters()) == count


def lively_network(planes_out, head="sigmoid", depth=2, batch_norm=True):
    """Random weights under which every layer, and so the whole halo, matters."""
    torch.manual_seed(0)
    network = MimoUNet(3, planes_out, head, width=4, depth=depth, batch_norm=batch_norm).eval()
    for name, values in network.state_dict().items():
        if values.ndim == 4:
            torch.nn.init.kaiming_normal_(values)
        elif name.endswith(("bias", "mean")):
            values.normal_(0, 0.2)
        elif values.ndim:
            values.uniform_(0.7, 1.3)
    return network


def plain_average(network, planes, stride):
    count, rows, columns = planes.shape
    step = network.stride_px
    widths = [(0, max(3 - count, 0)), (0, -rows % step), (0, -columns % step)]
    padded = torch.tensor(np.pad(planes, widths, "reflect"))
    votes = [[] for _ in padded]
    for start in {*range(0, len(padded) - 2, stride), len(padded) - 3}:
        with torch.no_grad():
            output = network.activate(network(padded[None, start : start + 3]))[0].numpy()
        for plane in range(3):
            votes[start + plane].append(output[plane : network.planes_out // 3 * 3 : 3])
    return np.stack([np.mean(v, axis=0) for v in votes], axis=1)[:, :count, :rows, :columns]


@pytest.mark.parametrize(
    ("network", "shape", "stride"),
    [
        ({"planes_out": 6}, (7, 75, 101), 1),
        ({"planes_out": 6}, (8, 75, 64), 2),
        ({"planes_out": 3, "depth": 4, "batch_norm": False}, (4, 20, 290), 3),
        ({"planes_out": 4, "head": "softmax", "depth": 3}, (3, 170, 33), 3),
        ({"planes_out": 3}, (2, 5, 3), 1),
        ({"planes_out": 3}, (1, 1, 40), 3),
    ],
)
def test_tiled_windows_equal_the_plain_network_on_whole_planes(network, shape, stride):
    network = lively_network(**network)
    planes = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    tiled = WindowedNetwork(network, stride).predict(planes, tile_px=27)
    np.testing.assert_allclose(tiled, plain_average(network, planes, stride), atol=2e-5)


def test_windows_that_cross_blocks_give_the_same_bits():
    planes = np.random.default_rng(0).normal(size=(8, 30, 30)).astype(np.float32)
    network = WindowedNetwork(lively_network(6), stride=2)
    blocks = [
        network.predict_box(lambda box: planes[box.slices], planes.shape, block)
        for block in BlockGrid(planes.shape, (3, 30, 30))
    ]
    np.testing.assert_array_equal(np.concatenate(blocks, axis=1), network.predict(planes))


def test_a_stride_that_skips_planes_is_refused():
    with pytest.raises(VolprocError, match="stride to 3 or less"):
        WindowedNetwork(lively_network(3), stride=4)


@pytest.mark.parametrize("shape", [(6, 40, 50), (2, 9, 50)])
def test_crops_keep_targets_on_their_pixels_and_can_all_hold_an_object(shape):
    planes = np.random.default_rng(0).random(shape, np.float32)
    planes[1, 5, 45] = 2
    example = Example(planes, np.stack([planes > 1, -planes]))
    inputs, targets = sample_crops([example], np.random.default_rng(0), 30, 3, 16, object_share=1)
    np.testing.assert_array_equal(targets[:, 1], -inputs)
    assert targets[:, 0].any(axis=(1, 2, 3)).all()
