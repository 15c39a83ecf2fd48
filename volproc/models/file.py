"""Model files: one safetensors file, with everything else in its metadata. No torch here."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from volproc.errors import VolprocError
from volproc.io.fingerprint import to_json
from volproc.io.image import UNKNOWN_VOXEL_SIZE, VoxelSize
from volproc.io.location import Location

FORMAT_VERSION = 1
_SAME_SCALE_RATIO = 1.25
STARTER_PATH = Path(__file__).with_name("starter.safetensors")


@dataclass(frozen=True)
class ModelCard:
    """All that a model file holds beside its weights."""

    recipe: str
    """The recipe that the model serves, such as "blebs"."""
    architecture: dict[str, Any]
    """The arguments that build the network."""
    threshold: float = 0.5
    preprocessing: dict[str, Any] = field(default_factory=dict)
    postprocessing: dict[str, Any] = field(default_factory=dict)
    """What training measured for the steps after the network, such as size limits."""
    voxel_size_um: VoxelSize = UNKNOWN_VOXEL_SIZE
    """What it was trained at. Unknown for a model that runs on any grid."""
    scores: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    """How it was made: data, steps, seed."""
    starter: bool = False
    """It has seen nothing but simulations."""


@dataclass(frozen=True, eq=False)
class Model:
    card: ModelCard
    weights: dict[str, np.ndarray]
    name: str = "the model"

    @cached_property
    def sha256(self) -> str:
        """Identifies the card and the weights, whatever the file is called."""
        return hashlib.sha256(to_json([self.card, _hash_weights(self.weights)])).hexdigest()

    def scale_note(self, name: str, pixel_um: float | None) -> str | None:
        """What to tell the user of an image whose pixels are clearly not of the trained size."""
        trained_um = self.card.voxel_size_um[2]
        if not (pixel_um and trained_um and is_other_scale(pixel_um / trained_um)):
            return None
        return (
            f"{name} has pixels of {pixel_um:g} µm, and {self.name} was trained at "
            f"{trained_um:g} µm. Train one at this magnification before trusting the count."
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file in one step, so that an interruption keeps the one before."""
        metadata = {f.name: to_json(getattr(self.card, f.name)).decode() for f in fields(ModelCard)}
        metadata["volproc_format"] = str(FORMAT_VERSION)
        metadata["weights_sha256"] = _hash_weights(self.weights)
        weights = {key: np.asarray(value, order="C") for key, value in self.weights.items()}
        Location.of(path).write(safetensors.numpy.save(weights, metadata))


def is_other_scale(ratio: float) -> bool:
    """Whether a network would notice that pixels are this many times the size that it knows."""
    return max(ratio, 1 / ratio) > _SAME_SCALE_RATIO


def load_model(source: str | os.PathLike[str] | Model, recipe: str | None = None) -> Model:
    """Open a model file, or the shipped one by the name "starter". It runs no code.

    With `recipe`, a model made for another recipe is refused.
    """
    model = source if isinstance(source, Model) else _read(str(source))
    if recipe is not None and model.card.recipe != recipe:
        raise VolprocError(
            f"{model.name} is a {model.card.recipe} model, and this needs a {recipe} model. "
            f"Make one with `volproc train {recipe}`."
        )
    return model


def _read(name: str) -> Model:
    path = STARTER_PATH if name == "starter" else Path(name)
    if not path.is_file():
        raise VolprocError(
            f"There is no model file at {path}. Give the file that `volproc train` wrote, "
            "or `starter`."
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if "volproc_format" not in metadata:
            raise ValueError("it has no volproc metadata")
        if int(metadata["volproc_format"]) > FORMAT_VERSION:
            raise VolprocError(f"{path} was written by a newer volproc. Upgrade volproc.")
        stated = {f.name: metadata[f.name] for f in fields(ModelCard) if f.name in metadata}
        card = msgspec.convert({k: msgspec.json.decode(v) for k, v in stated.items()}, ModelCard)
        model = Model(card, weights, name)
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise ValueError("some weights are not finite")
        if metadata.get("weights_sha256") != _hash_weights(weights):
            raise ValueError("its weights do not match their checksum")
    except (safetensors.SafetensorError, msgspec.MsgspecError, ValueError, TypeError) as error:
        raise VolprocError(
            f"Cannot read the model {path}: it is damaged, or not a volproc model ({error}). "
            "Copy it again from the original, or train a new one."
        ) from error
    return model


def _hash_weights(weights: dict[str, np.ndarray]) -> str:
    state = hashlib.sha256()
    for key in sorted(weights):
        state.update(key.encode())
        state.update(weights[key].tobytes())
    return state.hexdigest()
