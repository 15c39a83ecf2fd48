"""Balances a trained best-focus network, so that its misses and its inventions cancel.

It pools held-back and training stacks. The held-back are too few to balance a count within
1%, and stacks that the network knows by heart are right at any setting, so do no harm.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace

import numpy as np

from volproc.grid import spread_indices
from volproc.kernels.grey import Preprocessing
from volproc.kernels.matching import ObjectScore
from volproc.kernels.neuron_scores import score_neurons
from volproc.kernels.neurons import Limits, Neuron, find_neurons, lean_inwards
from volproc.models.neuron_card import Postprocessing
from volproc.training.best_focus_data import AnnotatedStack
from volproc.training.budget import Budget

_THRESHOLDS = np.arange(10, 61, 2.5) / 100
_INWARD_LOGITS = np.arange(-6, 10) / 3
_CELLS_A_LOGIT = 2
"""What leaning must gain, so that a few annotations change nothing."""
_SCORING_S_A_VOXEL = 2e-7
_MAX_SCORING_S, _MAX_SCORING_SHARE = 30, 0.05


def scoring_s(stacks: Iterable[AnnotatedStack]) -> float:
    return _SCORING_S_A_VOXEL * sum(stack.channels[0].size for stack in stacks)


def affordable(stacks: Sequence[AnnotatedStack], budget: Budget) -> list[AnnotatedStack]:
    """As many stacks, from all the animals, as there is time to score."""
    spare_s = min(_MAX_SCORING_S, _MAX_SCORING_SHARE * budget.left_s)
    count = int(spare_s / max(scoring_s([stack]) for stack in stacks))
    return [stacks[index] for index in spread_indices(len(stacks), count)]


def balance(
    predict: Callable[[np.ndarray], np.ndarray],
    preprocessing: Preprocessing,
    limits: Limits,
    held_back: Sequence[AnnotatedStack],
    trained_on: Sequence[AnnotatedStack],
) -> tuple[Postprocessing, ObjectScore]:
    """Give the steps after the network, and their score on the held-back stacks."""
    stacks = [*held_back, *trained_on]
    outputs = [(stack, predict(preprocessing(stack.channels))[0]) for stack in stacks]
    limits = _choose_threshold(outputs, preprocessing, limits)

    def found(stack: AnnotatedStack, binned: np.ndarray, logit: float) -> list[Neuron]:
        lean_inwards(binned := binned.copy(), logit)
        return find_neurons(preprocessing.unbin(binned, stack.shape), limits)

    def inner_count(logit: float) -> int:
        return sum(
            _count_inner(found(stack, binned, logit), stack, limits) for stack, binned in outputs
        )

    true_count = sum(_count_inner(stack.neurons, stack, limits) for stack in stacks)
    # The count between the guards makes the estimate. A network leans by a percent or two in
    # giving a cell to a guard plane or to its neighbour, which no threshold mends.
    logit = min(
        _INWARD_LOGITS.tolist(),
        key=lambda logit: abs(inner_count(logit) - true_count) + _CELLS_A_LOGIT * abs(logit),
    )
    scores = (
        score_neurons(found(stack, binned, logit), stack.neurons)
        for stack, binned in outputs[: len(held_back)]
    )
    return Postprocessing(**asdict(limits), inward_logit=logit), sum(scores, ObjectScore())


def _choose_threshold(
    outputs: Sequence[tuple[AnnotatedStack, np.ndarray]],
    preprocessing: Preprocessing,
    limits: Limits,
) -> Limits:
    candidates = [replace(limits, threshold=threshold) for threshold in _THRESHOLDS.tolist()]
    scores = [ObjectScore()] * len(candidates)
    for stack, binned in outputs:
        planes = list(preprocessing.unbin(binned, stack.shape))
        for index, candidate in enumerate(candidates):
            scores[index] += score_neurons(find_neurons(planes, candidate), stack.neurons)
    return candidates[least_biased(scores)]


def _count_inner(neurons: Sequence[Neuron], stack: AnnotatedStack, limits: Limits) -> int:
    """Slivers at the image's edge are left out, as they are by a counting frame."""
    (planes, height, width), margin_px = stack.shape, limits.min_area_px**0.5
    return sum(
        0 < neuron.plane < planes - 1
        and margin_px < min(neuron.y, neuron.x, height - 1 - neuron.y, width - 1 - neuron.x)
        for neuron in neurons
    )


def least_biased(scores: Sequence[ObjectScore]) -> int:
    """Choose the best F1, less twice the count error: F1 alone prefers to count too few.

    >>> least_biased([ObjectScore(matched=95, predicted=96, true=100), ObjectScore(96, 100, 100)])
    1
    """
    return int(np.argmax([s.f1 - 2 * abs(s.predicted / s.true - 1) for s in scores]))
