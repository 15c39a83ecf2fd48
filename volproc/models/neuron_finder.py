"""A best-focus model at work: from a stack's pixels to its neurons."""

from collections.abc import Sequence

import numpy as np
import torch

from volproc.io.settings import build_parameters
from volproc.kernels.grey import Preprocessing
from volproc.kernels.neurons import Limits, Neuron, find_neurons, lean_inwards
from volproc.models.file import Model
from volproc.models.mimo import MimoUNet
from volproc.models.mimo_inference import WindowedNetwork
from volproc.models.neuron_card import check_stack, model_limits, model_postprocessing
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
        self._model, self.limits = model, limits or model_limits(model)
        self._inward_logit = model_postprocessing(model).inward_logit
        self.network = WindowedNetwork(build_network(model, MimoUNet), stride, device)

    def __call__(self, channels: Sequence[np.ndarray], name: str = "The stack") -> list[Neuron]:
        shape = channels[0].shape
        check_stack(self._model, name, shape, len(channels))
        probabilities = self.network.predict(self.preprocessing(channels))[0]
        lean_inwards(probabilities, self._inward_logit)
        return find_neurons(self.preprocessing.unbin(probabilities, shape), self.limits)
