"""What a best-focus model's card asks of its input. No torch here, so it is checked at once."""

from volproc.errors import VolprocError
from volproc.grid import Shape
from volproc.io.settings import build_parameters
from volproc.kernels.neurons import Limits
from volproc.models.file import Model


def model_limits(model: Model) -> Limits:
    """The threshold and the size limits that training chose."""
    return build_parameters(Limits, model.card.postprocessing, {"threshold": model.card.threshold})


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
