"""A picture of how a result's objects compare with the truth's."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from volproc.kernels.outlines import trace_rings

Panel = tuple[str, np.ndarray | None, Sequence[np.ndarray]]
"""A title, the plane's pixels if known, and a mask for each of `OUTCOMES`."""

# Okabe and Ito's colours, which colour-blind readers can tell apart.
OUTCOMES = {
    "result, matched": "#009e73",
    "result, extra": "#e69f00",
    "truth, found": "#56b4e9",
    "truth, missed": "#ff79c7",
}
_WIDTH_IN = 12
_MAX_SHOWN_PX = 2048


def save_overlay(path: Path, count: int, panels: Iterable[Panel]) -> None:
    """Draw `count` planes with their objects' outlines, coloured by outcome."""
    columns = min(count, 2)
    rows = -(-count // columns)
    figure = Figure(layout="constrained")
    for index, (title, pixels, masks) in enumerate(panels, start=1):
        height, width = masks[0].shape
        axes = figure.add_subplot(rows, columns, index, facecolor="black", title=title)
        if pixels is not None:
            step = -(-max(height, width) // _MAX_SHOWN_PX)
            shown = np.nan_to_num(pixels[::step, ::step].astype(np.float32), posinf=0, neginf=0)
            low, high = np.percentile(shown, [0.5, 99.9])
            axes.imshow(shown, cmap="gray", vmin=low, vmax=high, extent=(0, width, height, 0))
        for mask, (label, colour) in zip(masks, OUTCOMES.items(), strict=True):
            rings = PolyCollection(
                trace_rings(mask), facecolor="none", edgecolor=colour, linewidth=0.7
            )
            rings.set_label(label if index == 1 else "")
            axes.add_collection(rings)
        axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
        panel_in = _WIDTH_IN / columns * min(height / width, 1.5)
        figure.set_size_inches(_WIDTH_IN, rows * (panel_in + 0.5) + 0.5)
    figure.legend(loc="outside lower center", ncols=len(OUTCOMES))
    figure.savefig(path, dpi=130, format="png")
