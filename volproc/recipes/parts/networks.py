"""Fits a network to an image: its channels, its normalisation and its tiles."""

import math
import numbers
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from volproc.errors import VolprocError, unknown
from volproc.grid import Shape
from volproc.io.image import Channel, Image
from volproc.io.planes import signal_channel
from volproc.kernels.intensity import Intensity
from volproc.kernels.reach import Reach
from volproc.kernels.tiling import plan_tiling
from volproc.models.bleb_probabilities import bleb_probabilities, bleb_reach
from volproc.models.file import Model, load_model
from volproc.models.own_network import (
    ACTIVATIONS,
    Normalise,
    OwnNetwork,
    build_named,
    import_named,
    layout_of,
    whole_tile_layers,
)
from volproc.ops.intensity import Gather, survey_tissue
from volproc.ops.predict import Predicted, TiledNetwork
from volproc.ops.resample import Resampled
from volproc.recipes.parts.bleb_scale import network_plane

Sizes = int | Sequence[int] | None
Choice = int | str
MAX_TILE_VOXELS = 2**28
_LOW_KEPT_SHARE = 0.2
_NAMED_FUNCTION = re.compile(r"[\w.]{2,}:[\w.]+")  # one letter is a Windows drive


@dataclass(frozen=True)
class Options:
    """What `volproc.predict` is told about a user's own network."""

    dimensions: int | None = None
    normalise: Any = None
    activation: str | None = None
    keep: Sizes = None
    tile: Sizes = None
    halo: Sizes = None
    overlap: Sizes = None


@dataclass(frozen=True)
class Plan:
    channels: list[int]
    predict: Callable[[Image, Gather | None, str], Image]
    """Gives the lazy prediction for the image, or for a copy of it, on a device."""
    identity: dict[str, Any]
    """What decides the answer, other than the pixels."""
    summary: dict[str, Any]
    notes: list[str]


def open_network(model: Any, options: Options) -> Callable[[Image, list[Choice]], Plan]:
    """Load a module, "package:function" or a blebs model, and give what fits it to an image."""
    if isinstance(model, str) and _NAMED_FUNCTION.fullmatch(model) and not Path(model).exists():
        model = build_named(model)
    if isinstance(model, nn.Module):
        return partial(_plan_own, model, options)
    if not isinstance(model, str | os.PathLike | Model):
        raise VolprocError(
            f"Cannot use a {type(model).__name__} as a model. Give a torch.nn.Module, "
            "package:function, or a file that `volproc train blebs` wrote."
        )
    if Path(str(getattr(model, "name", model))).suffix in (".pt", ".pth", ".ckpt"):
        raise VolprocError(
            f"{model} is a torch checkpoint, which does not say how to build its network. Write a "
            "function that builds it and loads these weights, and give --model package:function."
        )
    if given := [f.name for f in fields(options) if getattr(options, f.name) is not None]:
        raise VolprocError(f"A model file sets its own --{given[0]}. Leave that option out.")
    return partial(plan_blebs, load_model(model, "blebs"))


def plan_blebs(model: Model, image: Image, chosen: list[Choice]) -> Plan:
    """Standardise and resample as `run blebs` does."""
    if len(chosen) > 1:
        raise VolprocError(f"{model.name} takes one channel, and {len(chosen)} were chosen.")
    index = signal_channel(image, chosen[0] if chosen else None).index
    shape, plane = image.info.shape, network_plane(image, model)
    tiling = plan_tiling((*shape[:2], *plane), bleb_reach(model), None, None, None)
    network = TiledNetwork(partial(bleb_probabilities, model), 2, tiling, [0], model.sha256)

    def predict(stored: Image, gather: Gather | None, device: str) -> Image:
        seen = Channel(stored, index)
        seen = seen if plane == shape[2:] else Channel(Resampled(seen, plane))
        inputs = [(seen.index, survey_tissue(seen, gather).intensity)]
        predicted = Predicted(seen.image, inputs, network, device)
        if plane == shape[2:]:
            return predicted
        back = Resampled(Channel(predicted), shape[2:])
        back.grain = (1, 1, *(min(side, 2048) for side in shape[2:]))  # seams cost whole tiles
        return back

    summary = {"threshold": model.card.threshold, "starter": model.card.starter}
    return Plan([index], predict, {"model": network.fingerprint()}, summary, [])


def _plan_own(module: nn.Module, options: Options, image: Image, chosen: list[Choice]) -> Plan:
    channels = [image.info.channel_index(c) for c in chosen] or list(range(image.info.channels))
    dimensions = layout_of(module) if options.dimensions is None else options.dimensions
    if dimensions not in (2, 3):
        raise VolprocError("Say whether the network takes planes or volumes: --dimensions 2 or 3.")
    if options.activation not in (None, *ACTIVATIONS):
        raise unknown("activation", str(options.activation), ACTIVATIONS)
    tile, halo, overlap = (
        _sizes(name, getattr(options, name), dimensions) for name in ("tile", "halo", "overlap")
    )
    function, intensities = _normalisation(options.normalise, len(channels))
    own = OwnNetwork.of(module, function)
    reach, outputs = own.measure(len(channels), dimensions, tile)
    own = own.with_activation(options.activation, len(channels), reach.probe)
    kept = list(range(outputs)) if options.keep is None else _numbers("keep", options.keep)
    if not kept or max(kept) >= outputs:
        raise VolprocError(f"Cannot keep outputs {kept}: the network has 0 to {outputs - 1}.")
    tiling = plan_tiling(image.info.shape, reach, tile, halo, overlap)
    weights = own.fingerprint(len(channels), reach.probe)
    network = TiledNetwork(own.in_task, dimensions, tiling, kept, weights)

    def predict(stored: Image, gather: Gather | None, device: str) -> Image:
        used = intensities or [
            survey_tissue(Channel(stored, c), gather).intensity for c in channels
        ]
        return Predicted(stored, list(zip(channels, used, strict=True)), network, device)

    axes = tiling.axes[-dimensions:]
    used_halo = tuple(axis.halo + axis.crop for axis in axes)
    notes = _seams(module, reach, used_halo)
    summary = {
        "dimensions": dimensions,
        "activation": own.activation,
        "halo": used_halo,
        "measured_halo": reach.halo,
        "overlap": [axis.overlap for axis in axes],
        "seam_free": not notes,
    }
    if options.activation is None and own.activation != "none":
        notes.append(
            f"The network gives logits, so a {own.activation} is applied. See --activation."
        )
    if tiling.kept_share < _LOW_KEPT_SHARE:
        notes.append(
            f"Only {tiling.kept_share:.0%} of each tile is kept, inside a halo of {used_halo}. "
            "A larger --tile is quicker, and so is a smaller --halo with some --overlap."
        )
    identity = {"model": weights, "tiles": tiling, "outputs": kept, "normalise": intensities}
    return Plan(channels, predict, identity, summary, notes)


def _seams(module: nn.Module, reach: Reach, halo: Shape) -> list[str]:
    """Say why the result will differ from the network's on the whole image, if it will."""
    if reach.halo:
        if all(used >= needed for used, needed in zip(halo, reach.halo, strict=True)):
            return []
        return [
            f"The network looks {reach.halo} voxels away, and the halo is {halo}, so there may be "
            "seams. Leave out --halo to have none, or blend them with --overlap."
        ]
    if layers := whole_tile_layers(module):
        cause = f"its {' and '.join(layers)} layers normalise by each tile's own statistics"
    elif reach.fixed:
        cause = f"it takes only tiles of {reach.probe}"
    else:
        cause = "its outputs, or its normalisation, depend on the whole tile"
    return [
        f"This network cannot be seam-free: {cause}. Results depend on --tile, so use the size "
        "that it was trained on. --overlap sets how far tiles are blended."
    ]


def _numbers(name: str, given: Any) -> list[int]:
    values = list(given) if np.iterable(given) else [given]
    if not all(isinstance(value, numbers.Integral) and int(value) >= 0 for value in values):
        raise VolprocError(f"--{name} takes whole numbers from 0, not {given}.")
    return list(map(int, values))


def _sizes(name: str, given: Sizes, dimensions: int) -> Shape | None:
    if given is None:
        return None
    values = _numbers(name, given)
    if len(values) not in (1, dimensions):
        raise VolprocError(f"--{name} takes one size, or {dimensions} for a {dimensions}D network.")
    sizes = tuple(values * (dimensions // len(values)))
    if math.prod(max(size, 1) for size in sizes) > MAX_TILE_VOXELS:
        raise VolprocError(
            f"--{name} {sizes} is too large: the limit is {MAX_TILE_VOXELS:,} voxels."
        )
    return sizes


def _normalisation(given: Any, channels: int) -> tuple[Normalise | None, list[Intensity] | None]:
    """Give a function of tiles, and each channel's centre and spread unless they are measured."""
    unchanged = [Intensity(0.0, 1.0)] * channels
    if isinstance(given, str) and _NAMED_FUNCTION.fullmatch(given):
        given = import_named(given)
    if callable(given):
        return given, unchanged
    if given is None or (isinstance(given, str) and given in ("none", "tissue")):
        return None, None if given == "tissue" else unchanged
    try:
        values = np.array(given.split(",") if isinstance(given, str) else given, float)
        pairs = np.broadcast_to(values.reshape(-1, 2), (channels, 2))
        if np.isfinite(pairs).all() and (pairs[:, 1] > 0).all():
            return None, [Intensity(*pair) for pair in pairs.tolist()]
    except (TypeError, ValueError):
        pass
    raise VolprocError(
        f"Cannot normalise by {given!r}. Give none, tissue, package:function, or CENTRE,SPREAD "
        f"with a spread above 0, once or for each of the {channels} channels."
    )
