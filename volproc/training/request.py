"""What `volproc train` hands to a recipe's training."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

from volproc.errors import VolprocError
from volproc.io.fingerprint import digest
from volproc.models.file import Model
from volproc.training.budget import Budget
from volproc.training.checkpoint import Checkpoint

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Request(Generic[Settings]):
    data: list[Path]
    output: Path
    settings: Settings
    budget: Budget
    device: torch.device
    start: Model | None = None
    """The model to go on from."""
    channel: int | str | None = None
    seed: int = 0
    overwrite: bool = False

    @property
    def picture_path(self) -> Path:
        return self.output.with_suffix(".png")

    def checkpoint(self, *data: object) -> Checkpoint:
        """The checkpoint that only these settings, this start and this `data` may resume."""
        start = self.start and self.start.sha256
        checkpoint = Checkpoint.beside(
            self.output, digest(self.settings, start, self.channel, self.seed, data)
        )
        if self.output.exists() and not self.overwrite and checkpoint.is_of_another_training():
            raise VolprocError(
                f"{self.output} is the model of an interrupted training on other data or settings. "
                "Repeat that command to finish it, choose another name, or add --overwrite."
            )
        return checkpoint
