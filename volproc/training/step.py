"""The gradients of one batch, computed the fastest way that the device has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

Loss = Callable[..., Tensor]
"""`loss(network, *tensors)`: the mean over the samples of a batch."""


def to_tensor(values: np.ndarray, device: torch.device | str) -> Tensor:
    """Put an array on the device, channels last if it is a batch of images."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)).to(device, non_blocking=True)
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


@contextmanager
def gradient_step(
    network: nn.Module, loss: Loss, device: torch.device | str
) -> Iterator[Callable[[Sequence[np.ndarray]], Tensor]]:
    """Give a function that sets the network's gradients from a batch, and returns its loss."""

    def step(batch: Sequence[np.ndarray]) -> Tensor:
        network.zero_grad()
        value = loss(network, *(to_tensor(values, device) for values in batch))
        value.backward()
        return value.detach()

    yield step
