"""The picture that a training leaves beside its model: its curves, and sample predictions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from volproc.training.checkpoint import Fit

Sample = tuple[np.ndarray, np.ndarray, np.ndarray]
"""An image (y, x), with the true and the predicted mask."""

_COLUMNS = 4


def save_picture(path: Path, fit: Fit, samples: Sequence[Sample] = ()) -> None:
    """Draw the losses, the other validation scores, and the samples below them."""
    rows = -(-len(samples) // _COLUMNS)
    figure = Figure(figsize=(12, 3.5 + 3 * rows), layout="constrained")
    grid = figure.add_gridspec(1 + rows, _COLUMNS)
    losses, scores = figure.add_subplot(grid[0, :2]), figure.add_subplot(grid[0, 2:])
    steps = [row["step"] for row in fit.history]
    for name in [name for name in fit.scores if name != "step"]:
        axes = losses if name.endswith("loss") else scores
        label = "validation loss" if name == "loss" else name.replace("_", " ")
        axes.plot(steps, [row[name] for row in fit.history], marker=".", label=label)
    scores.set_visible(bool(scores.lines))
    for axes in (losses, scores):
        axes.axvline(fit.scores["step"], color="grey", linestyle=":", label="kept")
        axes.set_xlabel("step")
        axes.legend()
    if all(min(row["loss"], row["training_loss"]) > 0 for row in fit.history):
        losses.set_yscale("log")
    scores.set_title("on the validation data")
    for index, (image, truth, predicted) in enumerate(samples):
        axes = figure.add_subplot(grid[1 + index // _COLUMNS, index % _COLUMNS])
        low, high = np.percentile(image, [0.5, 99.9])
        axes.imshow(image, cmap="gray", vmin=low, vmax=high)
        for mask, colour in ((truth, "deepskyblue"), (predicted, "orange")):
            if mask.any() and not mask.all():
                axes.contour(mask != 0, [0.5], colors=colour, linewidths=0.8)
        axes.set_axis_off()
    if samples:
        figure.supxlabel("Validation samples. Blue: annotated. Orange: predicted.")
    figure.savefig(path, dpi=90, format="png")
