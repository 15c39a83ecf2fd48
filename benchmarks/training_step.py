"""Times a BlebNet training step against plain torch, with the same network, batch and loss.

python benchmarks/training_step.py
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from volproc.models.blebnet import BlebNet
from volproc.training.blebs_network import bleb_loss
from volproc.training.loop import Schedule, fit

WARM_UP = 10
CASES = [(8, 96, 40), (8, 320, 6)]
"""Samples, crop size and timed steps: the default batch, and one of the paper's crops."""


def plain(batches: Callable, steps: int) -> None:
    network = BlebNet()
    optimiser = torch.optim.Adam(network.parameters())
    for step in range(steps):
        images, targets, weights = map(torch.from_numpy, batches(None, step))
        optimiser.zero_grad()
        losses = functional.cross_entropy(network(images), targets.long(), reduction="none")
        (losses * weights).mean().backward()
        optimiser.step()


def ours(preconditioned: bool) -> Callable:
    def train(batches: Callable, steps: int) -> None:
        schedule = Schedule(steps, 1e-3, preconditioned=preconditioned, validate_every=steps)
        fit(BlebNet(), batches, bleb_loss, lambda _: {"loss": 0}, schedule)

    return train


def step_ms(train: Callable, samples: int, size_px: int, steps: int) -> float:
    images = np.random.default_rng(0).standard_normal((samples, 1, size_px, size_px), np.float32)
    batch = [images, (images[:, 0] > 2).astype(np.float32), np.ones_like(images[:, 0])]
    starts = []

    def batches(*_: object) -> list[np.ndarray]:
        starts.append(time.perf_counter())
        return batch

    warm_up = min(WARM_UP, steps // 2)
    train(batches, warm_up + steps + 1)
    return 1000 * float(np.diff(starts[warm_up:]).mean())


def compare(samples: int, size_px: int, steps: int, soap: bool = True) -> tuple[float, float]:
    """Give the milliseconds of a plain step and of ours: by default with SOAP, as training has."""
    ways = (plain, ours(soap))
    rounds = [[step_ms(train, samples, size_px, steps) for train in ways] for _ in range(2)]
    plain_ms, ours_ms = np.min(rounds, axis=0)
    return float(plain_ms), float(ours_ms)


if __name__ == "__main__":
    for case in CASES:
        for name, soap in (("Adam", False), ("SOAP", True)):
            plain_ms, ours_ms = compare(*case, soap)
            print(
                f"{case[0]} × {case[1]} px: plain torch {plain_ms:.1f} ms, "
                f"volproc with {name} {ours_ms:.1f} ms, {plain_ms / ours_ms:.2f}×"
            )
