"""Moves weights between model files and torch modules."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from volproc.errors import VolprocError
from volproc.models.file import Model

Network = TypeVar("Network", bound=nn.Module)


def weights_of(network: nn.Module) -> dict[str, np.ndarray]:
    return {key: value.cpu().numpy().copy() for key, value in network.state_dict().items()}


def build_network(model: Model, kind: Callable[..., Network]) -> Network:
    """Build `kind` from the model's architecture, with its weights, ready for inference."""
    try:
        network = kind(**model.card.architecture)
        network.load_state_dict({key: torch.tensor(w) for key, w in model.weights.items()})
    except (TypeError, ValueError, RuntimeError) as error:
        raise VolprocError(
            f"Cannot use {model.name}: its weights do not fit the network that it describes. "
            "Copy it again from the original, or train a new one."
        ) from error
    return network.eval()
