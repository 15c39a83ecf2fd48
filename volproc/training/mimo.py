"""What the two trainings of the MIMO U-Net share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta
from torch import nn

from volproc.training.loop import Schedule, Validate
from volproc.training.step import Loss, to_tensor

Width = Annotated[int, Meta(ge=1, le=128)]
Betas = tuple[Annotated[float, Meta(ge=0, lt=1)], Annotated[float, Meta(ge=0, lt=1)]]
Share = Annotated[float, Meta(ge=0, le=1)]
_Count = Annotated[int, Meta(ge=1, le=10**9)]


@dataclass(frozen=True)
class MimoSettings:
    width: Width = 8
    """The filters of the first level. Each level below has twice as many."""
    depth: Annotated[int, Meta(ge=1, le=5)] = 3
    batch_norm: bool = True
    batch: Annotated[int, Meta(ge=1, le=1024)] = 8
    steps: _Count | None = None
    """Train for this many steps, and not by the clock or by `epochs`."""
    epochs: _Count | None = None
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 4e-3
    constant_rate: bool = False
    """No warm-up and no decay."""
    preconditioned: bool = False
    """SOAP in place of Adam."""
    betas: Betas = (0.9, 0.99)
    eps: Annotated[float, Meta(gt=0, le=1)] = 1e-8
    weight_decay: Share = 0.02
    max_gradient_norm: Annotated[float, Meta(gt=0)] | None = 1.0

    def architecture(self, planes_in: int, planes_out: int) -> dict[str, Any]:
        sizes = {"width": self.width, "depth": self.depth, "batch_norm": self.batch_norm}
        return {"planes_in": planes_in, "planes_out": planes_out, **sizes}

    def schedule(self, epoch_steps: int, seed: int) -> Schedule:
        epochs = None if self.steps else self.epochs
        return Schedule(
            steps=epochs * epoch_steps if epochs else self.steps,
            validate_every=epoch_steps if epochs else None,
            learning_rate=self.learning_rate,
            constant_rate=self.constant_rate,
            preconditioned=self.preconditioned,
            betas=self.betas,
            eps=self.eps,
            weight_decay=self.weight_decay,
            max_gradient_norm=self.max_gradient_norm,
            seed=seed,
        )


def loss_on(batches: Sequence[Sequence[np.ndarray]], loss: Loss, device: torch.device) -> Validate:
    """A validation that gives the mean loss on fixed batches."""

    def validate(network: nn.Module) -> dict[str, float]:
        tensors = ([to_tensor(values, device) for values in batch] for batch in batches)
        return {"loss": sum(float(loss(network, *batch)) for batch in tensors) / len(batches)}

    return validate
