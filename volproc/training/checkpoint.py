"""The state of an unfinished training, in one safetensors file, so that resuming runs no code."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from volproc.errors import VolprocError
from volproc.io.location import Location


@dataclass
class Fit:
    """How far a training has come."""

    steps: int = 0
    progress: float = 0.0
    """The share of the schedule that is done."""
    history: list[dict[str, float]] = field(default_factory=list)
    """A row for each validation: step, training_loss, and what the validation gave."""
    best: int | None = None
    """The row whose weights are kept."""
    stopped_early: bool = False
    resumed_at_step: int = 0

    @property
    def scores(self) -> dict[str, float]:
        """The row of the kept weights."""
        return {} if self.best is None else self.history[self.best]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    fingerprint: str
    """Of the data and settings. A file with another fingerprint is not resumed."""

    @classmethod
    def beside(cls, model_path: Path, fingerprint: str) -> Checkpoint:
        return cls(model_path.with_name(f"{model_path.name}.checkpoint"), fingerprint)

    def save(
        self,
        fit: Fit,
        network: nn.Module,
        optimiser: torch.optim.Optimizer,
        best: dict[str, Tensor],
    ) -> None:
        groups = {"now": network.state_dict(), "best": best, **optimiser.state_dict()["state"]}
        tensors = {
            f"{group}/{name}": value.detach().cpu().contiguous().clone()
            for group, values in groups.items()
            for name, value in values.items()
        }
        metadata = {"fingerprint": self.fingerprint, "fit": msgspec.json.encode(fit).decode()}
        Location.of(self.path).write(safetensors.torch.save(tensors, metadata))

    def restore(
        self, network: nn.Module, optimiser: torch.optim.Optimizer
    ) -> tuple[Fit, dict[str, Tensor]]:
        """Load the network and optimiser, and give the fit and its best weights so far."""
        if not self.path.is_file():
            return Fit(), {}
        groups: dict[str, dict[str, Tensor]] = {}
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("fingerprint") != self.fingerprint:
                    return Fit(), {}
                for key in file.keys():  # noqa: SIM118
                    group, name = key.split("/", 1)
                    groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
            fit = msgspec.json.decode(metadata["fit"], type=Fit)
            network.load_state_dict(groups.pop("now"))
            best = groups.pop("best", {})
            moments = {int(index): values for index, values in groups.items()}
            optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
        except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise VolprocError(
                f"Cannot resume from {self.path}: it is damaged. Delete it to train from the start."
            ) from error
        for weight, state in optimiser.state.items():  # the fused step wants the weight's layout
            for name, value in state.items():
                if value.shape == weight.shape:
                    state[name] = torch.empty_like(weight).copy_(value)
        fit.resumed_at_step = fit.steps
        return fit, best

    def is_of_another_training(self) -> bool:
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                return (file.metadata() or {}).get("fingerprint") != self.fingerprint
        except (safetensors.SafetensorError, OSError):
            return False

    def discard(self) -> None:
        """Call this once the model file is complete."""
        self.path.unlink(missing_ok=True)
