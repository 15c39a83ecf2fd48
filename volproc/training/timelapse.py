"""Trains the MIMO U-Net that finds cells in every frame of a sequence."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from volproc.io.settings import build_parameters
from volproc.kernels.cells import CellSizes, cell_edges, encode_mask, find_cells
from volproc.kernels.ctc import CtcScore, score_frame
from volproc.kernels.frames import Normalisation, Preprocessing, unbin_frame
from volproc.models.file import Model, ModelCard
from volproc.models.mimo import MimoUNet
from volproc.models.mimo_inference import WindowedNetwork
from volproc.models.weights import build_network, weights_of
from volproc.training.checkpoint import Fit
from volproc.training.crops import Example, sample_crops
from volproc.training.curves import Sample, save_picture
from volproc.training.loop import fit
from volproc.training.mimo import MimoSettings, loss_on
from volproc.training.request import Request
from volproc.training.sequences import (
    FULL,
    AnnotatedSequence,
    cell_areas,
    check_memory,
    find_sequences,
    prepare,
)

DEFAULT_MINUTES = 10
_MIN_BINNED_DIAMETER_PX = 16
_VALIDATION_PX = 2**19
_SCORED_FRAMES = 6
_RESERVE_S = 4


@dataclass(frozen=True)
class Settings(MimoSettings):
    """With `--from`, the network and its preprocessing are that model's."""

    window: Annotated[int, Meta(ge=1, le=64)] = 3
    cores: bool = True
    """Also learn each cell's core, which keeps touching cells apart."""
    normalisation: Normalisation = "compress"
    bin_px: Annotated[int, Meta(ge=1, le=16)] | None = None
    """By default 1, 2, 4 or 8: the most that leaves small cells 16 px across."""
    crop_px: Annotated[int, Meta(ge=16, le=4096)] | None = 64
    """In binned pixels. None takes whole frames."""
    edge_weight: Annotated[float, Meta(ge=0, le=1000)] = 2.0
    """Added to the weight, 1, of pixels near a cell's edge."""
    augment: bool = True
    """Vary brightness and noise, and swap x with y. Flips are always on."""
    validation_share: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    smallest_percentile: Annotated[float, Meta(ge=0, le=50)] = 1.0
    """The training cell that counts as the smallest. Above 0, a stray speck does not."""


@dataclass(frozen=True)
class _Part:
    """Consecutive frames of a sequence."""

    sequence: AnnotatedSequence
    first: int
    example: Example


def train(request: Request[Settings]) -> dict[str, Any]:
    settings = request.settings
    sequences = find_sequences(request.data, request.channel)
    annotated, areas = zip(*map(cell_areas, sequences), strict=True)
    areas_px = np.concatenate(areas)
    sizes = CellSizes(
        int(np.percentile(areas_px, settings.smallest_percentile)), round(areas_px.mean())
    )
    architecture, preprocessing = _design(request, areas_px)
    check_memory(sequences, preprocessing.bin_px)
    training, validation = _split(sequences, annotated, settings, preprocessing, sizes)
    held_out = bool(validation)
    validation = validation or training

    torch.manual_seed(request.seed)
    network = build_network(request.start, MimoUNet) if request.start else MimoUNet(**architecture)
    if not request.start:
        nn.init.constant_(network.logits.bias, -1.5)  # type: ignore[arg-type]
    crop_px = _crop_px(training, settings, network.stride_px)
    draw = partial(_batch, settings, preprocessing, network.planes_in, crop_px)
    rng = np.random.default_rng(0)
    count = math.ceil(_VALIDATION_PX / (settings.batch * crop_px**2))
    checks = [draw([p.example for p in validation], rng, augment=False) for _ in range(count)]

    voxel_sizes = {sequence.channel.image.info.voxel_size_um[1:] for sequence in sequences}
    card = ModelCard(
        "timelapse",
        architecture,
        preprocessing=asdict(preprocessing),
        postprocessing=asdict(sizes),
        voxel_size_um=(None, *(voxel_sizes.pop() if len(voxel_sizes) == 1 else (None, None))),
    )
    made = {"frames": sum(map(len, annotated)), "seed": request.seed, "settings": asdict(settings)}

    def keep(network: nn.Module, state: Fit, **scores: Any) -> None:
        scores |= {"loss": state.scores["loss"], "held_out": held_out}
        described = replace(card, scores=scores, training={**made, "steps": state.steps})
        Model(described, weights_of(network)).save(request.output)

    examples = [part.example for part in training]
    checkpoint = request.checkpoint([s.channel.image.fingerprint() for s in sequences], areas_px)
    state = fit(
        network,
        lambda rng, _: draw(examples, rng, augment=settings.augment),
        _loss,
        loss_on(checks, _loss, request.device),
        settings.schedule(_epoch(settings, examples, network.planes_in, crop_px), request.seed),
        budget=request.budget.share(reserve_s=min(_RESERVE_S, 0.2 * request.budget.left_s)),
        device=request.device,
        checkpoint=checkpoint,
        keep=keep,
    )
    windowed = WindowedNetwork(network, device=request.device)
    score, samples = _score(windowed, validation, preprocessing.bin_px, sizes)
    keep(network, state, seg=score.seg, det=score.det)
    save_picture(request.picture_path, state, samples)
    checkpoint.discard()
    scored_on = "held-out frames" if held_out else "training frames (too few to hold any out)"
    return {
        "steps": state.steps,
        "frames": made["frames"],
        "held_out": held_out,
        "seg": score.seg,
        "det": score.det,
        **asdict(sizes),
        **asdict(preprocessing),
        "text": f"Trained for {state.steps:,} steps on {made['frames']:,} annotated frames, and "
        f"wrote {request.output}.\nAgainst the outlines of {score.references:,} cells in "
        f"{scored_on}: SEG {score.seg:.3f}, DET {score.det:.3f}. See {request.picture_path}.",
    }


def _design(
    request: Request[Settings], areas_px: np.ndarray
) -> tuple[dict[str, Any], Preprocessing]:
    if request.start:
        card = request.start.card
        return card.architecture, build_parameters(Preprocessing, card.preprocessing)
    settings = request.settings
    diameter_px = 2 * math.sqrt(np.percentile(areas_px, 10) / math.pi)
    fitting = max((n for n in (2, 4, 8) if diameter_px / n >= _MIN_BINNED_DIAMETER_PX), default=1)
    architecture = settings.architecture(settings.window, settings.window * (1 + settings.cores))
    return architecture, Preprocessing(settings.normalisation, settings.bin_px or fitting)


def _split(
    sequences: Sequence[AnnotatedSequence],
    annotated: Sequence[list[int]],
    settings: Settings,
    preprocessing: Preprocessing,
    sizes: CellSizes,
) -> tuple[list[_Part], list[_Part]]:
    """Hold out the end of each sequence, so that no window has frames on both sides."""
    training, validation = [], []
    for sequence, frames in zip(sequences, annotated, strict=True):
        whole = prepare(sequence, preprocessing, math.sqrt(sizes.mean_cell_px / math.pi))
        held = min(math.ceil(settings.validation_share * len(frames)), len(frames) - 1)
        cut = frames[-held] if held else sequence.count
        training.append(_Part(sequence, 0, Example(whole.planes[:cut], whole.targets[:, :cut])))
        if held:
            end = Example(whole.planes[cut:], whole.targets[:, cut:])
            validation.append(_Part(sequence, cut, end))
    return training, validation


def _crop_px(training: Sequence[_Part], settings: Settings, stride_px: int) -> int:
    crop_px = settings.crop_px or max(max(part.example.planes.shape[1:]) for part in training)
    return max(math.ceil(crop_px / stride_px), 2) * stride_px


def _epoch(settings: Settings, examples: Sequence[Example], window: int, crop_px: int) -> int:
    """The steps that cover the pixels of every training window once."""
    window_px = sum(max(len(e.planes) - window + 1, 1) * e.planes[0].size for e in examples)
    return math.ceil(window_px / (settings.batch * crop_px**2))


def _batch(
    settings: Settings,
    preprocessing: Preprocessing,
    window: int,
    crop_px: int,
    examples: Sequence[Example],
    rng: np.random.Generator,
    augment: bool,
) -> list[np.ndarray]:
    """Windows, their cell and core targets, and each pixel's weight."""
    windows, targets = sample_crops(
        examples, rng, settings.batch, window, crop_px, object_share=0.7, transpose=augment
    )
    targets /= FULL
    cell, core, near_edge, known = targets.swapaxes(0, 1)
    if augment:
        windows = _vary(windows, rng, preprocessing.normalisation)
    weights = known * (1 + settings.edge_weight * near_edge)
    return [windows, np.concatenate([cell, core], axis=1), weights]


def _vary(windows: np.ndarray, rng: np.random.Generator, normalisation: str) -> np.ndarray:
    """Change each window's brightness and dark level, and add noise to some."""

    def each(spread: float) -> np.ndarray:
        return rng.normal(0, spread, (len(windows), 1, 1, 1)).astype(np.float32)

    noise = rng.standard_normal(windows.shape, np.float32) * np.maximum(each(0.25), 0)
    if normalisation == "equalise":
        return windows * np.exp(each(0.1)) + each(0.15) + noise
    return np.arcsinh((np.sinh(windows) + noise) * np.exp(each(0.4)) + each(0.15))


def _loss(network: nn.Module, windows: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Binary cross-entropy, summed over the outputs. A network without cores skips theirs."""
    logits = network(windows)
    outputs = logits.shape[1]
    weights = weights.repeat(1, outputs // weights.shape[1], 1, 1)
    return outputs * functional.binary_cross_entropy_with_logits(
        logits, targets[:, :outputs], weights
    )


def _score(
    network: WindowedNetwork, parts: Sequence[_Part], bin_px: int, sizes: CellSizes
) -> tuple[CtcScore, list[Sample]]:
    """Score the first few frames of each part against their outlines."""
    score, samples = CtcScore(), list[Sample]()
    for part in parts:
        known = part.example.targets[3].any(axis=(1, 2))
        start = int(known.argmax())
        planes = part.example.planes[start : start + math.ceil(_SCORED_FRAMES / len(parts))]
        probabilities = network.predict(planes)
        first = part.first + start
        for frame, truth in part.sequence.labels(range(first, first + len(planes))):
            plane, *maps = (
                unbin_frame(values, bin_px)[: truth.shape[0], : truth.shape[1]]
                for values in (planes[frame - first], *probabilities[:, frame - first])
            )
            cells = find_cells(encode_mask(maps, 0.5), sizes.limits())
            score += score_frame(cells, truth)
            if len(samples) < 4:
                samples.append(
                    (plane, (truth > 0) & ~cell_edges(truth), (cells > 0) & ~cell_edges(cells))
                )
    return score, samples
