"""Any `torch.nn.Module`, with its user's normalisation, as a function of NumPy tiles."""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
import xxhash
from torch import nn

from volproc.errors import VolprocError
from volproc.grid import Shape
from volproc.io.fingerprint import digest
from volproc.kernels.reach import Reach, crop_of, least_cropped, measure_reach, noise, probe_shapes
from volproc.models.device import task_device

Normalise = Callable[[np.ndarray], np.ndarray]
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda output: output,
    "sigmoid": torch.sigmoid,
    "softmax": lambda output: output.softmax(dim=0),
}
_WHOLE_TILE_LAYERS = ("InstanceNorm", "GroupNorm")
_PLAIN = (bool, int, float, str, type(None))
_TELLING_VALUES = (-100.3, 0, 0.37, 1.7, 11.3, 97.1, 251.9, 1013.7, 4091.3, 30011.7, 65003.1)
_moving = threading.Lock()


def import_named(spec: str) -> Any:
    """Import `package:name`. As with `python -m`, the current folder is searched too."""
    module, _, name = spec.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        found = import_module(module.removesuffix(".py"))
        if Path(getattr(found, "__file__", None) or "").parent == Path(here):
            cloudpickle.register_pickle_by_value(found)  # workers may start in another folder
        return reduce(getattr, name.split("."), found)
    except Exception as error:
        raise VolprocError(
            f"Cannot import {spec}: {error!r}. Name a function in a module that is installed or "
            "is in the current folder, such as my_package.networks:build."
        ) from error


def build_named(spec: str) -> nn.Module:
    """Call `package:function`, which takes no arguments and gives a network with its weights."""
    found = import_named(spec)
    try:
        network = found if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise VolprocError(f"{spec} failed when called without arguments: {error!r}.") from error
    if not isinstance(network, nn.Module):
        raise VolprocError(f"{spec} gave a {type(network).__name__}. Return a torch.nn.Module.")
    return network


def layout_of(network: nn.Module) -> int | None:
    """2 or 3, if the network's convolutions say which."""
    ranks = {weights.ndim - 2 for weights in network.parameters()}
    return 3 if 3 in ranks else 2 if 2 in ranks else None


def whole_tile_layers(network: nn.Module) -> list[str]:
    """The kinds of layer in a network that normalise by the statistics of their input."""
    kinds = {
        getattr(layer, "original_name", type(layer).__name__)
        for layer in network.modules()
        if not getattr(layer, "track_running_stats", False)
    }
    return sorted(kind for kind in kinds if kind.startswith(_WHOLE_TILE_LAYERS))


@dataclass(frozen=True)
class OwnNetwork:
    """Maps (channels, ...) to (outputs, ...). Each worker keeps one copy on each device."""

    network: nn.Module
    normalise: Normalise | None = None
    activation: str = "none"
    _placed: dict[str, nn.Module] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, network: nn.Module, normalise: Normalise | None) -> OwnNetwork:
        """Take a copy, so that the caller's network keeps its device and training mode."""
        with torch.no_grad():
            return cls(copy.deepcopy(network).cpu().float().eval(), normalise)

    @cached_property
    def _packed(self) -> bytes:
        return cloudpickle.dumps((self.network, self.normalise, self.activation))

    def __reduce__(self) -> tuple:
        return _unpack, (self._packed,)

    def __call__(self, tile: np.ndarray, device: str = "cpu") -> np.ndarray:
        tile = np.array(tile, np.float32, order="C")  # a copy: either step may work in place
        if self.normalise:
            tile = np.ascontiguousarray(self.normalise(tile), np.float32)
        with torch.inference_mode():
            output = self._on(device)(torch.from_numpy(tile)[None].to(device))
            if isinstance(output, list | tuple):
                output = output[0]  # deep supervision puts the full-size output first
            if not isinstance(output, torch.Tensor):
                raise TypeError(f"it gave a {type(output).__name__}, not a tensor")
            output = output if output.ndim == tile.ndim else output[0]
            return ACTIVATIONS[self.activation](output.float()).cpu().numpy()

    def in_task(self, tile: np.ndarray, device: str) -> np.ndarray:
        device = task_device(device)
        try:
            return self(tile, device)
        except Exception as error:
            raise VolprocError(
                f"The network failed on a tile of {tile.shape}: {error!r}. "
                "If it ran out of memory, give a smaller --tile."
            ) from error

    def _on(self, device: str) -> nn.Module:
        if device == "cpu":
            return self.network
        with _moving:
            if device not in self._placed:
                self._placed[device] = copy.deepcopy(self.network).to(device)
        return self._placed[device]

    def measure(self, channels: int, dimensions: int, tile: Shape | None) -> tuple[Reach, int]:
        """Find what the network needs of its tiles, and its number of outputs."""
        problem = ""
        for shape in (*probe_shapes(dimensions), *([tile] if tile else [])):
            try:
                answer = self(noise(channels, shape))
            except Exception as error:
                problem = repr(error) if shape == tile or not problem else problem
                continue
            problem = f"for {shape} it gave {answer.shape[1:]}, which is not on the same grid"
            if (crop := crop_of(shape, answer.shape[1:])) is not None:
                reach = measure_reach(self._attempt, channels, shape, crop)
                if reach.fixed and any(crop):
                    break
                return least_cropped(self._attempt, channels, reach), len(answer)
        given = f"(1, {channels}, {'z, ' * (dimensions == 3)}y, x)"
        raise VolprocError(
            f"The network does not work on tiles of {given}: {problem}. Check --channel and "
            "--dimensions. If it takes one size only, give that as --tile."
        )

    def _attempt(self, tile: np.ndarray) -> np.ndarray | None:
        with suppress(Exception), np.errstate(all="ignore"):
            return self(tile)
        return None

    def with_activation(self, activation: str | None, channels: int, probe: Shape) -> OwnNetwork:
        """Given None, add one unless the outputs stay within 0 to 1 whatever the input."""
        if activation is None:
            given = noise(channels, probe)
            bare = replace(self, normalise=None)
            activation = "none"
            for answer in (bare._attempt(given * gain) for gain in (1, 1e4, -1e4)):
                if answer is not None and ((answer < 0) | (answer > 1)).any():
                    activation = "sigmoid" if len(answer) == 1 else "softmax"
        return replace(self, activation=activation)

    def fingerprint(self, channels: int, probe: Shape) -> str:
        """Changes with the weights, the layers, their code, and what the normalisation does."""
        state = xxhash.xxh3_128()
        for name, values in (*self.network.named_parameters(), *self.network.named_buffers()):
            state.update(name.encode())
            state.update(values.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        if self.normalise:
            spread = np.resize(np.array(_TELLING_VALUES, np.float32), (channels, *probe))
            with np.errstate(all="ignore"):
                normalised = np.asarray(self.normalise(spread), np.float32)
            # Rounded, so that another processor's last bits do not count as a change.
            state.update((np.nan_to_num(normalised).view(np.uint32) >> 10).tobytes())
        layers = [_describe(layer) for layer in self.network.modules()]
        return digest(state.hexdigest(), repr(self.network), layers, self.activation)


@lru_cache(maxsize=1)
def _unpack(packed: bytes) -> OwnNetwork:
    """On a Dask worker: the tasks of one run share a network."""
    return OwnNetwork(*cloudpickle.loads(packed))


def _describe(layer: nn.Module) -> list[object]:
    """A layer's plain settings, and the code of its `forward` if that is the user's."""
    settings = {
        key: repr(value)
        for key, value in vars(layer).items()
        if isinstance(value, _PLAIN) and key[0] != "_"
    }
    if isinstance(layer, torch.jit.ScriptModule):
        return [settings, getattr(layer, "code", "")]
    code = getattr(type(layer).forward, "__code__", None)
    if code is None or type(layer).__module__.startswith("torch."):
        return [settings]
    constants = [repr(value) for value in code.co_consts if isinstance(value, _PLAIN)]
    return [settings, code.co_code.hex(), code.co_names, constants]
