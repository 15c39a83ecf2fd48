"""Adam in the eigenbasis of each kernel's gradients: SOAP (Vyas et al. 2024, arXiv:2409.11321).

For networks as small as BlebNet the rotations cost little, and the loss falls in far fewer steps.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MAX_ROTATED = 128
_COVARIANCE_RATE = 0.03
_STEPS_PER_BASIS = 10
_MAX_RATIO = 2.0
"""Adam's own steps stay below about this. Just after the basis turns, the squares are of other
directions than the mean, and an unbounded step can wreck the network."""


class Soap(torch.optim.Optimizer):
    """A kernel is rotated along its inputs, its outputs and its taps. A bias gets plain Adam."""

    def __init__(
        self, weights: Iterable[Tensor], betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(weights, {"lr": 0, "betas": betas, "eps": eps, "decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        first, second = group["betas"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            gradient = weight.grad.flatten(2) if weight.ndim > 2 else weight.grad
            state = self.state[weight]
            if not state:
                state["step"] = torch.zeros(())
                state["mean"], state["square"] = gradient.new_zeros((2, *gradient.shape))
            step = int(state["step"].add_(1))
            bases = _bases(state, gradient, step)
            state["mean"].lerp_(gradient, 1 - first)
            state["square"].lerp_(_rotate(gradient, bases).square(), 1 - second)
            scale = (state["square"] / (1 - second**step)).sqrt_().add_(group["eps"])
            inverses = [None if basis is None else basis.T for basis in bases]
            ratio = _rotate(state["mean"], bases) / scale.mul_(1 - first**step)
            change = _rotate(ratio.clamp_(-_MAX_RATIO, _MAX_RATIO), inverses)
            if group["decay"]:
                weight.mul_(1 - group["lr"] * group["decay"])
            weight.sub_(change.reshape(weight.shape), alpha=group["lr"])


def _bases(state: dict[str, Tensor], gradient: Tensor, step: int) -> list[Tensor | None]:
    """Follow the gradient's covariance along each axis, and give its eigenvectors."""
    for axis, size in enumerate(gradient.shape):
        if gradient.ndim > 1 and 1 < size <= _MAX_ROTATED:
            rows = gradient.movedim(axis, 0).flatten(1)
            if step == 1:
                state[f"covariance{axis}"] = gradient.new_zeros((size, size))
            covariance = state[f"covariance{axis}"]
            covariance.addmm_(rows, rows.T, beta=1 - _COVARIANCE_RATE, alpha=_COVARIANCE_RATE)
            if step < _STEPS_PER_BASIS or step % _STEPS_PER_BASIS == 0:
                # Dead units leave rows of zeros, on which float32 may fail to converge.
                vectors = torch.linalg.eigh(covariance.double().nan_to_num(0, 0, 0))[1]
                state[f"basis{axis}"] = vectors.to(gradient.dtype).contiguous()
    return [state.get(f"basis{axis}") for axis in range(gradient.ndim)]


def _rotate(values: Tensor, bases: list[Tensor | None]) -> Tensor:
    for basis in bases:  # each turn moves the first axis to the end
        values = values.movedim(0, -1)
        values = values if basis is None else values @ basis
    return values
