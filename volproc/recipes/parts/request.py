"""What a recipe is asked to do."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from volproc.engine.compute import Compute
from volproc.engine.engine import Engine
from volproc.errors import VolprocError
from volproc.io.image import Channel
from volproc.io.planes import signal_channel
from volproc.io.regions import Regions
from volproc.models.file import Model, load_model
from volproc.ops.result import Result
from volproc.ops.target import Target, Work


@dataclass(frozen=True)
class Order:
    """The part of a request that is the same for every image of a collection."""

    recipe: str
    name: str
    parameters: Any
    """An instance of the recipe's `Parameters`."""
    compute: Compute
    model: Model | None = None
    channel: int | str | None = None


def require_model(recipe: str, model: str | os.PathLike[str] | Model | None) -> Model:
    if model is not None:
        return load_model(model, recipe)
    message = (
        f"{recipe} needs a model. Give one that `volproc train {recipe}` made with --model FILE"
    )
    if recipe == "blebs":
        message += (
            ", which is the way to counts that you can publish. For a first look, give "
            "--model starter: those weights have seen only simulations, never a real bleb"
        )
    raise VolprocError(f"{message}.")


@dataclass(frozen=True)
class Request:
    """One image to process. Nothing has been written when a recipe's `run` receives it."""

    order: Order
    target: Target
    engine: Engine
    regions: Regions | None = None

    def channel(self) -> Channel:
        """The chosen channel of the source, which may not be ingested yet."""
        return signal_channel(self.target.image, self.order.channel)

    def make(
        self,
        work: Work,
        *,
        channel: int | None = None,
        parameters: Any = None,
        inputs: dict[str, Any] | None = None,
    ) -> Result:
        """Ingest if need be, then do `work`, unless the store already has this very result.

        `parameters` are those really used, if the recipe filled in defaults. `inputs` are the
        fingerprints of whatever else decides the answer.
        """
        order, model = self.order, self.order.model
        identity = {
            "recipe": order.recipe,
            "parameters": order.parameters if parameters is None else parameters,
            "model": model and model.sha256,
            "exact": model and order.compute.exact,
            "regions": self.regions and self.regions.fingerprint(),
            **(inputs or {}),
        }
        provenance = {"model": model and {"name": model.name, "card": model.card}}
        channel = self.channel().index if channel is None else channel
        return self.target.make(
            self.engine, order.compute, order.name, channel, identity, work, provenance
        )
