"""`volproc train blebs`: BlebNet from outlines, then its threshold, then its scout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta
from torch import nn

from volproc.engine.progress import say
from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.annotations import load_annotated
from volproc.io.fingerprint import checksum
from volproc.models.blebnet import BlebModel
from volproc.models.file import STARTER_PATH, Model, ModelCard, load_model
from volproc.models.weights import build_network, weights_of
from volproc.ops.intensity import survey_tissue
from volproc.training.blebs_crops import Crops
from volproc.training.blebs_data import Shrink, bleb_masks, common_scale, split
from volproc.training.blebs_network import (
    Validation,
    bleb_loss,
    find_sections,
    start_from_background,
)
from volproc.training.blebs_scout import distil
from volproc.training.checkpoint import Fit
from volproc.training.curves import Sample, save_picture
from volproc.training.loop import Schedule, fit
from volproc.training.request import Request

DEFAULT_MINUTES = 5.0
_NETWORK_SHARE = 0.85
_SCOUT_STEPS = 6000
_SCOUT_LESSONS = 4000
_CLOSING_S = 3.0
_SAMPLES, _SAMPLE_PX = 8, 192

Count = Annotated[int, Meta(ge=1, le=10**9)]
Widths = Annotated[tuple[Annotated[int, Meta(ge=1, le=512)], ...], Meta(min_length=1, max_length=5)]


@dataclass(frozen=True)
class Settings:
    steps: Count | None = None
    """Train for this many steps, and not by the clock: the same seed gives the same model."""
    batch: Annotated[int, Meta(ge=1, le=1024)] = 8
    learning_rate: Annotated[float, Meta(gt=0, le=1)] | None = None
    """0.006, or 0.002 when going on from a model."""
    patience: Count | None = 6
    """Stop after this many validations without a lower loss."""
    validation_share: Annotated[float, Meta(gt=0, le=0.5)] = 0.1
    shrink_outlines: Shrink = "auto"
    widths: Widths | None = None
    """The filters at each level: (10, 20, 30), or those of the model to go on from."""


def train(request: Request[Settings]) -> dict[str, Any]:
    settings, seed = request.settings, request.seed
    model, architecture = _first_model(request)
    annotated = load_annotated(
        request.data,
        channel=request.channel,
        measure=lambda volume: survey_tissue(volume).intensity,
    )
    planes, voxel_size_um = common_scale(annotated.planes)
    masks, shrunk = bleb_masks(planes, settings.shrink_outlines)
    data = split(planes, masks, settings.validation_share, seed)
    outlines = sum(int(np.count_nonzero(np.bincount(p.labels.ravel())[1:])) for p in planes)
    notes = list(annotated.notes)
    if shrunk:
        notes.append(f"{shrunk} of the {outlines} outlines were shrunk to their bright core.")
    summary = f"{outlines} outlines on {len(planes)} planes. Held out: {data.description}."
    say("\n".join([*notes, summary]))
    facts = {
        "planes": len(planes),
        "outlines": outlines,
        "shrunk_outlines": shrunk,
        "held_out": data.description,
        "seed": seed,
        "from_sha256": request.start and request.start.sha256,
    }
    # Until its scout is taught, a model has none, and is run in full.
    card = ModelCard(
        "blebs", {**architecture, "scout_widths": None}, voxel_size_um=voxel_size_um, training=facts
    )
    scout, model.scout = model.scout, None

    def keep(_: nn.Module, state: Fit) -> None:
        unfinished = replace(card, scores=state.scores, training={**facts, "finished": False})
        Model(unfinished, weights_of(model)).save(request.output)

    crops, validation = Crops(data.training), Validation(data.validation)
    checkpoint = request.checkpoint(
        [checksum(p.image.tobytes() + p.distance_px.tobytes()) for p in data.training]
    )
    rate = settings.learning_rate or (2e-3 if request.start else 6e-3)
    state = fit(
        model.network,
        lambda rng, _: crops.batch(rng, settings.batch),
        bleb_loss,
        validation,
        blebnet_schedule(settings.steps, rate, seed, settings.patience),
        budget=request.budget.share(_NETWORK_SHARE, _CLOSING_S),
        device=request.device,
        checkpoint=checkpoint,
        keep=keep,
        title="BlebNet",
    )
    logits = validation.logits(model.network)
    threshold, score = validation.choose_threshold(logits)
    scores = {name: getattr(score, name) for name in ("precision", "recall", "f1", "jaccard")}
    scores["objects"] = score.true
    facts |= {"steps": state.steps, "stopped_early": state.stopped_early, "finished": True}
    card = replace(card, threshold=threshold, scores=scores, training=facts)
    Model(card, weights_of(model)).save(request.output)
    save_picture(request.picture_path, state, _samples(validation, logits, threshold))

    assert scout is not None
    as_imaged = Crops(data.training, degraded_share=0, misjudgement=0.2)
    scores["scout"] = distil(
        scout,
        model.network,
        threshold,
        lambda rng, size_px: crops.draw(rng, size_px)[0],
        lambda rng, size_px: as_imaged.draw(rng, size_px)[0],
        lessons=min(settings.steps or _SCOUT_LESSONS, _SCOUT_LESSONS),
        steps=min(settings.steps or _SCOUT_STEPS, _SCOUT_STEPS),
        budget=request.budget.share(reserve_s=1),
        seed=seed,
        learning_rate=2e-3,
    )
    model.scout = scout
    Model(replace(card, architecture=architecture), weights_of(model)).save(request.output)
    checkpoint.discard()
    text = (
        f"Wrote {request.output} and {request.picture_path} after {state.steps} steps.\n"
        f"On {score.true} held-out outlines ({data.description}), plane by plane: "
        f"precision {score.precision:.2f}, sensitivity {score.recall:.2f}, F1 {score.f1:.2f}, "
        f"at threshold {threshold:g}.\nThose outlines chose the weights and the threshold. "
        "For an independent score, use `volproc evaluate` on another animal."
    )
    return {
        **facts,
        "resumed_at_step": state.resumed_at_step,
        "threshold": threshold,
        "voxel_size_um": voxel_size_um,
        "validation": scores,
        "picture": str(request.picture_path),
        "notes": notes,
        "text": text,
    }


def blebnet_schedule(
    steps: int | None, learning_rate: float, seed: int, patience: int | None = None
) -> Schedule:
    return Schedule(
        steps, learning_rate, preconditioned=True, betas=(0.95, 0.99), patience=patience, seed=seed
    )


def _first_model(request: Request[Settings]) -> tuple[BlebModel, dict[str, Any]]:
    """Give the model to train, and its architecture. The starter's scout is a head start."""
    starter, widths = load_model(STARTER_PATH), request.settings.widths
    if request.start:
        inherited = tuple(request.start.card.architecture.get("widths", (10, 20, 30)))
        if widths not in (None, inherited):
            raise VolprocError(
                f"{request.start.name} has widths {inherited}. Leave out either --from or widths."
            )
        widths = inherited
    architecture = dict(starter.card.architecture)
    architecture["widths"] = widths or architecture["widths"]
    torch.manual_seed(request.seed)
    model = BlebModel(**architecture)
    model.scout = build_network(starter, BlebModel).scout
    if request.start:
        model.network = build_network(request.start, BlebModel).network
    else:
        start_from_background(model.network)
    return model, architecture


def _samples(validation: Validation, logits: list[np.ndarray], threshold: float) -> list[Sample]:
    """Squares round held-out blebs, spread over all of them."""
    sites = [
        (plane, box, values, centre)
        for (plane, box), values in zip(validation.regions, logits, strict=True)
        for centre in plane.blebs
        if (Box.at(centre.tolist(), (1, 1)) & box).size
    ]
    samples = []
    for index in np.unique(np.linspace(0, len(sites) - 1, min(len(sites), _SAMPLES)).astype(int)):
        plane, box, values, centre = sites[index]
        square = Box.at((centre - _SAMPLE_PX // 2).tolist(), (_SAMPLE_PX, _SAMPLE_PX)) & box
        predicted = find_sections(values[square.slices_in(box)], threshold)
        image = plane.image[square.slices].astype(np.float32)
        samples.append((image, plane.mask[square.slices], predicted))
    return samples
