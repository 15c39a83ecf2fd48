"""The MIMO paper's matching of neurons, and its scores."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from volproc.kernels.matching import ObjectScore, match_pairs
from volproc.kernels.neurons import Neuron

MATCH_DISTANCE_PX = 10.0


def score_neurons(
    predicted: Sequence[Neuron], true: Sequence[Neuron], distance_px: float = MATCH_DISTANCE_PX
) -> ObjectScore:
    """Match one to one, in any plane, where the true centroid is in the prediction or near it."""
    centres = np.array([(neuron.x, neuron.y) for neuron in true]).reshape(-1, 2)
    candidates = []
    for index, neuron in enumerate(predicted):
        low, high = neuron.outline.min(axis=0), neuron.outline.max(axis=0)
        near = ((centres >= low - distance_px) & (centres <= high + distance_px)).all(axis=1)
        candidates += [
            (index, other)
            for other in np.flatnonzero(near)
            if cv2.pointPolygonTest(neuron.outline, centres[other].tolist(), True) >= -distance_px
        ]
    return ObjectScore(len(match_pairs(np.array(candidates))), len(predicted), len(true))


def paper_scores(score: ObjectScore) -> dict[str, float]:
    """The columns of the paper's table. The count error is in percent, and has no sign."""
    return {
        "count_error_percent": 100 * abs(score.predicted - score.true) / max(score.true, 1),
        "accuracy": score.object_jaccard,
        "precision": score.precision,
        "recall": score.recall,
        "f1": score.f1,
    }


def score_table(by_animal: Mapping[str, ObjectScore]) -> tuple[dict[str, Any], str]:
    """The paper's table, with a row for each animal above its mean and deviation, and as text."""
    rows = {animal: paper_scores(score) for animal, score in by_animal.items()}
    table: dict[str, Any] = {
        "animals": {
            animal: {"true": score.true, "predicted": score.predicted, **rows[animal]}
            for animal, score in by_animal.items()
        }
    }
    lines = [(animal, row) for animal, row in table["animals"].items()]
    if len(rows) > 1:
        columns = {name: [row[name] for row in rows.values()] for name in next(iter(rows.values()))}
        table["mean"] = {name: statistics.mean(values) for name, values in columns.items()}
        table["std"] = {name: statistics.stdev(values) for name, values in columns.items()}
        lines += [("Mean", table["mean"]), ("STD", table["std"])]
    width = max(len(name) for name, _ in lines)
    text = [f"{'':{width}}    True   Found  Count error (%)  Accuracy  Precision  Recall     F1"]
    text += [
        f"{name:{width}}{row.get('true', ''):8}{row.get('predicted', ''):8}"
        f"{row['count_error_percent']:17.2f}{row['accuracy']:10.3f}{row['precision']:11.3f}"
        f"{row['recall']:8.3f}{row['f1']:7.3f}"
        for name, row in lines
    ]
    return table, "\n".join(text)
