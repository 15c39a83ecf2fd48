"""What a best-focus model's card asks of its input. No torch here, so it is checked at once."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from volproc.errors import VolprocError
from volproc.grid import Shape
from volproc.io.settings import build_parameters, part_of
from volproc.kernels.neurons import Limits
from volproc.models.file import Model


@dataclass(frozen=True)
class Postprocessing(Limits):
    """What training chose for the steps after the network."""

    inward_logit: Annotated[float, Meta(ge=-10, le=10)] = 0.0
    """For `lean_inwards`. It corrects one network, so a run cannot set it."""


def model_postprocessing(model: Model) -> Postprocessing:
    card = model.card
    return build_parameters(Postprocessing, card.postprocessing, {"threshold": card.threshold})


def model_limits(model: Model) -> Limits:
    return part_of(Limits, model_postprocessing(model))


def check_stack(model: Model, name: str, shape: Shape, channels: int) -> None:
    """Refuse a (z, y, x) stack that the model cannot read."""
    if channels != len(model.card.preprocessing.get("grey_weights", ())):
        kinds = ("in colour", "grey") if channels > 1 else ("grey", "in colour")
        raise VolprocError(
            f"{name} is {kinds[0]}, and the stacks that trained {model.name} were {kinds[1]}. "
            "Give it stacks like those, with the same --channel."
        )
    if shape[0] < (window := model.card.architecture.get("planes_in", 1)):
        raise VolprocError(
            f"{name} has {shape[0]} plane{'s' * (shape[0] > 1)}, and the model needs {window} or "
            "more. Copy the missing planes from the original."
        )
