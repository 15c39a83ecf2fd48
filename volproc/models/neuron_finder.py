"""A best-focus model at work: from a stack's pixels to its neurons."""

from collections.abc import Sequence

import numpy as np
import torch

from volproc.errors import VolprocError
from volproc.io.settings import build_parameters
from volproc.kernels.grey import Preprocessing
from volproc.kernels.neurons import Limits, Neuron, find_neurons
from volproc.models.file import Model
from volproc.models.mimo import MimoUNet
from volproc.models.mimo_inference import WindowedNetwork
from volproc.models.weights import build_network


class NeuronFinder:
    """Threads may share one. `limits` replaces what training chose."""

    def __init__(
        self,
        model: Model,
        limits: Limits | None = None,
        stride: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        self.preprocessing = build_parameters(Preprocessing, model.card.preprocessing)
        self.limits = limits or build_parameters(
            Limits, model.card.postprocessing, {"threshold": model.card.threshold}
        )
        self.network = WindowedNetwork(build_network(model, MimoUNet), stride, device)

    def __call__(self, channels: Sequence[np.ndarray], name: str = "The stack") -> list[Neuron]:
        shape, weights = channels[0].shape, self.preprocessing.grey_weights
        if len(channels) != len(weights):
            kinds = ("grey", "in colour") if len(weights) > 1 else ("in colour", "grey")
            raise VolprocError(
                f"{name} is {kinds[0]}, and the model's training stacks were {kinds[1]}. "
                "Give it stacks like those, with the same --channel."
            )
        if shape[0] < self.network.window:
            raise VolprocError(
                f"{name} has {shape[0]} plane{'s' * (shape[0] > 1)}, and the model needs "
                f"{self.network.window} or more. Copy the missing planes from the original."
            )
        probabilities = self.network.predict(self.preprocessing(channels))[0]
        return find_neurons(self.preprocessing.unbin(probabilities, shape), self.limits)
