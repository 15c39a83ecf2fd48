"""A blebs model as a function from standardised tiles to probabilities, with no screening."""

from functools import lru_cache

import numpy as np
import torch

from volproc.kernels.reach import Reach
from volproc.models.blebnet import BlebModel
from volproc.models.device import task_device
from volproc.models.fast_blebnet import FastBlebNet
from volproc.models.file import Model
from volproc.models.weights import build_network


@lru_cache(maxsize=16)
def _network(model: Model, device: str) -> FastBlebNet:
    return FastBlebNet(build_network(model, BlebModel).network, device)


def bleb_reach(model: Model) -> Reach:
    network = _network(model, "cpu")
    halo, stride = (network.halo_px,) * 2, (network.stride_px,) * 2
    return Reach((2 * halo[0] + stride[0],) * 2, halo, stride, halo)


def bleb_probabilities(model: Model, tile: np.ndarray, device: str) -> np.ndarray:
    """Map a (1, y, x) tile to the probabilities inside its halo."""
    device = task_device(device)
    return _network(model, device)(torch.from_numpy(tile).to(device)).sigmoid().cpu().numpy()
