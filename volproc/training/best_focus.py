"""`volproc train best-focus`, with leave-one-animal-out cross-validation if it is asked for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.io.fingerprint import checksum
from volproc.io.names import natural_key
from volproc.kernels.matching import ObjectScore
from volproc.kernels.neuron_scores import score_neurons, score_table
from volproc.kernels.neurons import paint_labels
from volproc.models.file import Model
from volproc.models.neuron_card import check_stack
from volproc.models.neuron_finder import NeuronFinder
from volproc.training.best_focus_data import AnnotatedStack, load_stacks
from volproc.training.best_focus_fit import Settings, fit_model
from volproc.training.checkpoint import Checkpoint
from volproc.training.curves import Sample, save_picture
from volproc.training.request import Request

DEFAULT_MINUTES = 10
_PICTURED_PLANES = 8


def train(request: Request[Settings]) -> dict[str, Any]:
    if request.start is not None:
        planes = request.start.card.architecture["planes_in"]
        request = replace(request, settings=replace(request.settings, planes=planes))
    settings = request.settings
    stacks, passed_over = load_stacks(
        request.data, settings.planes, request.channel, settings.first_slice
    )
    if request.start is not None:
        check_stack(request.start, stacks[0].name, stacks[0].shape, len(stacks[0].channels))
    checkpoint = request.checkpoint([_fingerprint(stack) for stack in stacks])
    folds = _folds(stacks, checkpoint, request.start) if settings.cross_validate else {}
    by_animal = {}
    for done, (animal, fold_checkpoint) in enumerate(folds.items()):
        share = replace(request, budget=request.budget.share(1 / (len(folds) + 1 - done)))
        by_animal[animal] = score_left_out(stacks, animal, share, fold_checkpoint)

    model, history, validation = fit_model(
        stacks, request, checkpoint=checkpoint, keep=lambda best: best.save(request.output)
    )
    lines = [
        f"Trained {request.output} for {history.steps:,} steps on {len(stacks) - len(validation)} "
        f"stacks, with threshold {model.card.threshold:g}. On the {len(validation)} that chose "
        f"its weights, F1 is {model.card.scores['validation']['f1']:.3f}."
    ]
    if passed_over:
        lines.append(
            f"Left out {len(passed_over)} stacks with no annotation, such as {passed_over[0]}."
        )
    if by_animal:
        table, text = score_table(by_animal)
        scores = {**model.card.scores, "cross_validation": table}
        model = replace(model, card=replace(model.card, scores=scores))
        lines += ["", "Each animal, scored by a model that has not seen it:", text]
    else:
        lines.append("To score animals that a model has not seen, add --cross-validate.")
    model.save(request.output)
    save_picture(request.picture_path, history, _samples(model, validation))
    for finished in (checkpoint, *folds.values()):
        finished.discard()
    return {
        "steps": history.steps,
        "stacks": len(stacks),
        "not_annotated": passed_over,
        "threshold": model.card.threshold,
        "grey_weights": model.card.preprocessing["grey_weights"],
        "limits": model.card.postprocessing,
        **model.card.scores,
        "text": "\n".join(lines),
    }


def score_left_out(
    stacks: Sequence[AnnotatedStack],
    animal: str,
    request: Request[Settings],
    checkpoint: Checkpoint | None = None,
) -> ObjectScore:
    """Train on the other animals, which alone decide every setting, and score this one."""
    others = [stack for stack in stacks if stack.animal != animal]
    model, _, _ = fit_model(others, request, checkpoint=checkpoint, title=f"without {animal}")
    finder = NeuronFinder(model, device=request.device)
    left_out = (stack for stack in stacks if stack.animal == animal)
    return sum((score_neurons(finder(s.channels), s.neurons) for s in left_out), ObjectScore())


def _folds(
    stacks: Sequence[AnnotatedStack], checkpoint: Checkpoint, start: Model | None
) -> dict[str, Checkpoint]:
    """A checkpoint for each animal. They stay until the end, so that no fold is trained twice."""
    animals = sorted({stack.animal for stack in stacks if stack.neurons}, key=natural_key)
    for animal in animals:
        if sum(bool(stack.neurons) and stack.animal != animal for stack in stacks) < 2:
            raise VolprocError(
                f"Without {animal}, fewer than two annotated stacks are left to train on. "
                "Cross-validation needs several animals, in folders animal/section/stack."
            )
    if start and (seen := set(animals) & set(start.card.training.get("animals", ()))):
        raise VolprocError(
            f"{start.name} was trained on {min(seen)}, which therefore cannot be left out. "
            "Cross-validate without --from."
        )
    path = checkpoint.path
    return {
        animal: replace(checkpoint, path=path.with_suffix(f".fold{number}{path.suffix}"))
        for number, animal in enumerate(animals, 1)
    }


def _fingerprint(stack: AnnotatedStack) -> list[object]:
    pixels = [checksum(np.ascontiguousarray(values).data) for values in stack.channels]
    return [stack.name, pixels, [(n.plane, n.area_px, n.y, n.x) for n in stack.neurons]]


def _samples(model: Model, stacks: Sequence[AnnotatedStack]) -> list[Sample]:
    finder, samples = NeuronFinder(model), []
    for stack in stacks[:: max(len(stacks) // _PICTURED_PLANES, 1)][:_PICTURED_PLANES]:
        true, found = (
            paint_labels(n, stack.shape) for n in (stack.neurons, finder(stack.channels))
        )
        z = int(np.count_nonzero(true, axis=(1, 2)).argmax())
        samples.append((stack.channels[-1][z], true[z], found[z]))
    return samples
