"""The gradients of one batch, computed the fastest way that the device has."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

Loss = Callable[..., Tensor]
"""`loss(network, *tensors)`: the mean over the samples of a batch."""

_COUPLING_LAYERS = (nn.BatchNorm2d, nn.Dropout, nn.Dropout2d)
"""They share statistics or random numbers between samples, so a batch cannot be split."""


def to_tensor(values: np.ndarray, device: torch.device | str) -> Tensor:
    """Put an array on the device, channels last if it is a batch of images."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)).to(device, non_blocking=True)
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


@contextmanager
def cpu_threads(count: int | None = None) -> Iterator[None]:
    """Compute with `count` threads, and put torch's setting back afterwards."""
    before = torch.get_num_threads()
    _use_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _use_threads(count: int) -> None:
    if torch.get_num_threads() != count:  # setting it empties oneDNN's cache
        torch.set_num_threads(count)


@contextmanager
def gradient_step(
    network: nn.Module, loss: Loss, device: torch.device | str
) -> Iterator[Callable[[Sequence[np.ndarray]], Tensor]]:
    """Give a function that sets the network's gradients from a batch, and returns its loss.

    On a CPU each core takes its own samples. Cores that share every layer, as they do by default,
    spend much of a step waiting for each other, above all on a busy machine.
    """
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    threads = torch.get_num_threads()
    coupled = any(isinstance(layer, _COUPLING_LAYERS) for layer in network.modules())
    cores = 1 if coupled or torch.device(device).type != "cpu" else threads

    def differentiate(part: Sequence[np.ndarray], share: float) -> list[Tensor]:
        value = share * loss(network, *(to_tensor(values, device) for values in part))
        return [value.detach(), *torch.autograd.grad(value, weights, materialize_grads=True)]

    def in_thread(part: Sequence[np.ndarray], share: float) -> list[Tensor]:
        _use_threads(max(int(threads * share), 1))
        return differentiate(part, share)

    def step(batch: Sequence[np.ndarray]) -> Tensor:
        samples = len(batch[0])
        if min(cores, samples) == 1:
            _use_threads(threads)
            results = [differentiate(batch, 1.0)]
        else:
            _use_threads(1)  # idle threads would spin on the cores that the parts need
            parts = list(zip(*(np.array_split(a, min(cores, samples)) for a in batch), strict=True))
            results = list(pool.map(in_thread, parts, [len(part[0]) / samples for part in parts]))
        value, *gradients = (reduce(Tensor.add, terms) for terms in zip(*results, strict=True))
        for weight, gradient in zip(weights, gradients, strict=True):
            # The fused optimiser needs each gradient in its weight's own layout.
            same = gradient.stride() == weight.stride()
            weight.grad = gradient if same else torch.empty_like(weight).copy_(gradient)
        return value

    with cpu_threads(), ThreadPoolExecutor(cores) as pool:
        yield step
