"""Fits one best-focus model: trains the network, and then balances it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated

import cv2
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from volproc.grid import ceil_div
from volproc.io.settings import build_parameters
from volproc.kernels.grey import Preprocessing
from volproc.kernels.neuron_scores import paper_scores
from volproc.kernels.neurons import Limits
from volproc.models.file import Model, ModelCard
from volproc.models.mimo import MimoUNet
from volproc.models.mimo_inference import WindowedNetwork
from volproc.models.weights import build_network, weights_of
from volproc.training.best_focus_balance import affordable, balance, scoring_s
from volproc.training.best_focus_data import (
    AnnotatedStack,
    make_example,
    measure_limits,
    measure_preprocessing,
    split_stacks,
)
from volproc.training.checkpoint import Checkpoint, Fit
from volproc.training.crops import Example, sample_crops
from volproc.training.loop import fit
from volproc.training.mimo import Betas, MimoSettings, Share, Width, loss_on
from volproc.training.request import Request

_VALIDATION_BATCHES = 16
_CHANGE_A_JITTER, _NOISE_A_JITTER = 0.75, 0.25


@dataclass(frozen=True)
class Settings(MimoSettings):
    """docs/stereology.md explains each. pipelines/best-focus-paper.toml has the paper's."""

    cross_validate: bool = False
    first_slice: Annotated[int, Meta(ge=0, le=1)] = 0
    validation_share: Annotated[float, Meta(gt=0, le=0.5)] = 0.2
    planes: Annotated[int, Meta(ge=1, le=64)] = 5
    binning: Annotated[int, Meta(ge=1, le=16)] | None = None
    width: Width = 16
    crop_px: Annotated[int, Meta(ge=32, le=1024, multiple_of=32)] = 64
    preconditioned: bool = True
    betas: Betas = (0.95, 0.99)
    weight_decay: Share = 0.05
    class_balance: Share = 0.1
    stain_jitter: Share = 0.25
    """The spread of random contrast and brightness."""
    focus_jitter: Share = 0.4
    """How far to vary the rate at which cells blur from plane to plane."""
    area_margin: Annotated[float, Meta(gt=0, le=1)] = 0.5
    min_merge_overlap: Share = 0.3


def shared_one_hot(covered: Tensor) -> Tensor:
    """Turn coverage (N, planes, H, W) into targets: 1/k where k cells overlap, background last.

    >>> shared_one_hot(torch.tensor([1.0, 0, 1]).view(1, 3, 1, 1)).flatten().tolist()
    [0.5, 0.0, 0.5, 0.0]
    """
    cells = covered.sum(dim=1, keepdim=True)
    return torch.cat([covered / cells.clamp(min=1), (1 - cells).clamp(min=0)], dim=1)


def weighted_loss(
    network: nn.Module, planes: Tensor, covered: Tensor, *, cell_weight: float
) -> Tensor:
    """The sum over classes of each one's weight times its binary cross-entropy."""
    targets = shared_one_hot(covered)
    probabilities = network(planes).float().softmax(dim=1)
    losses = functional.binary_cross_entropy(probabilities, targets, reduction="none")
    by_class = losses.mean(dim=(0, 2, 3))
    return cell_weight * by_class[:-1].sum() + by_class[-1]


def fit_model(
    stacks: Sequence[AnnotatedStack],
    request: Request[Settings],
    *,
    checkpoint: Checkpoint | None = None,
    keep: Callable[[Model], None] | None = None,
    title: str = "training",
) -> tuple[Model, Fit, list[AnnotatedStack]]:
    """Give the model, its history, and the stacks that were held back.

    `keep` is handed each best model so far, before it is balanced.
    """
    settings, start = request.settings, request.start
    rng = np.random.default_rng(request.seed)
    training, validation = split_stacks(stacks, settings.validation_share, rng)
    if start is None:
        preprocessing = measure_preprocessing(training, settings.binning, rng)
    else:
        preprocessing = build_parameters(Preprocessing, start.card.preprocessing)
    examples, held_back = (
        [make_example(s, preprocessing) for s in side] for side in (training, validation)
    )
    limits = _limits(training, settings)
    cover = float(np.mean([example.targets.mean() for example in examples]))
    odds = max(1 / max(cover, 1e-6) - settings.planes, 1)  # background against one plane's class
    loss = partial(weighted_loss, cell_weight=odds**settings.class_balance)
    architecture, network = _first_network(request, odds)
    sizes = {stack.voxel_size_um for stack in stacks}
    card = ModelCard(
        "best-focus",
        architecture,
        preprocessing=asdict(preprocessing),
        voxel_size_um=sizes.pop() if len(sizes) == 1 else (None, None, None),
        training={
            "settings": asdict(settings),
            "seed": request.seed,
            "animals": sorted({stack.animal for stack in stacks}),
            "stacks": [stack.name for stack in stacks],
            "neurons": sum(len(stack.neurons) for stack in stacks),
        },
    )

    def packed(limits: Limits, history: Fit, scores: dict[str, float]) -> Model:
        postprocessing = asdict(limits)
        done = replace(
            card,
            threshold=postprocessing.pop("threshold"),
            postprocessing=postprocessing,
            scores={"validation": {"loss": history.scores["loss"], **scores}},
            training={**card.training, "steps": history.steps},
        )
        return Model(done, weights_of(network))

    def batches(rng: np.random.Generator, step: int) -> list[np.ndarray]:
        crops = (_refocused_crop(examples, rng, settings) for _ in range(settings.batch))
        planes, covered = map(np.stack, zip(*crops, strict=True))
        gain, offset = rng.normal(0, settings.stain_jitter, (2, len(planes), 1, 1, 1))
        return [(planes * np.exp(gain) + offset).astype(np.float32), covered]

    checks = [
        _crops(held_back, rng, settings)
        for _ in range(min(_epoch(held_back, settings), _VALIDATION_BATCHES))
    ]

    also_scored = affordable(training, request.budget)
    history = fit(
        network,
        batches,
        loss,
        loss_on(checks, loss, request.device),
        settings.schedule(_epoch(examples, settings), request.seed),
        budget=request.budget.share(0.98, reserve_s=2 + scoring_s([*validation, *also_scored])),
        device=request.device,
        checkpoint=checkpoint,
        keep=keep and (lambda _, history: keep(packed(limits, history, {}))),
        title=title,
    )
    predict = WindowedNetwork(network, 1, request.device).predict
    limits, score = balance(predict, preprocessing, limits, validation, also_scored)
    return packed(limits, history, paper_scores(score)), history, validation


def _limits(stacks: Sequence[AnnotatedStack], settings: Settings) -> Limits:
    """A cell that is partly hidden is found smaller than it was outlined, hence the margin."""
    measured = measure_limits(stacks)
    least_px = max(round(settings.area_margin * measured.min_area_px), measured.min_edge_area_px)
    return replace(
        measured, threshold=0.3, min_area_px=least_px, min_merge_overlap=settings.min_merge_overlap
    )


def _first_network(request: Request[Settings], background_odds: float) -> tuple[dict, MimoUNet]:
    if request.start is not None:
        return request.start.card.architecture, build_network(request.start, MimoUNet)
    settings = request.settings
    architecture = settings.architecture(settings.planes, settings.planes + 1)
    architecture["head"] = "softmax"
    torch.manual_seed(request.seed)
    network = MimoUNet(**architecture)
    with torch.no_grad():  # start from the classes' frequencies, and save the steps to learn them
        network.get_parameter("logits.bias")[-1] = np.log(background_odds)
    return architecture, network


def _crops(
    examples: Sequence[Example], rng: np.random.Generator, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    planes, targets = sample_crops(examples, rng, settings.batch, settings.planes, settings.crop_px)
    return planes, targets[:, 0]


def _refocused_crop(
    examples: Sequence[Example], rng: np.random.Generator, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """A crop as if cells blurred faster or more slowly with depth.

    Whether a cell lies in an end plane or just outside the stack must be read from how it changes
    between planes. A network that reads it from sharpness miscounts an animal that blurs otherwise.
    """
    jitter, size = settings.focus_jitter, (settings.crop_px,) * 2
    side_px = round(settings.crop_px * np.exp(rng.uniform(-jitter, jitter)))
    (planes,), ((covered,),) = sample_crops(examples, rng, 1, settings.planes, side_px)
    planes = np.stack([cv2.resize(plane, size, interpolation=cv2.INTER_CUBIC) for plane in planes])
    mean = planes.mean(axis=0)
    planes = mean + (planes - mean) * np.exp(rng.normal(0, _CHANGE_A_JITTER * jitter))
    # Or the grain of the noise would give the zoom away.
    planes += rng.uniform(0, _NOISE_A_JITTER * jitter) * rng.standard_normal(planes.shape)
    return planes, np.stack([cv2.resize(plane, size) for plane in covered])


def _epoch(examples: Sequence[Example], settings: Settings) -> int:
    """The steps whose crops hold as many voxels as the examples do."""
    batch_voxels = settings.batch * settings.planes * settings.crop_px**2
    return ceil_div(sum(example.planes.size for example in examples), batch_voxels)
