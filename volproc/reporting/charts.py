"""Plots, as SVG whose texts the browser draws."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from volproc.reporting.page import Chart, Data

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
GREY = "#9aa7b4"
_MAX_BINS = 40
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "volproc",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": "#5d6b7a",
    "xtick.color": "#5d6b7a",
    "ytick.color": "#5d6b7a",
    "legend.frameon": False,
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def chart(title: str, data: Data, draw: Callable[[Axes], object], x: str, y: str) -> Chart:
    """Have `draw` fill axes that are labelled `x` and `y`."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")  # a user's names cause these
        figure = Figure((3.7, 2.5), layout="constrained")
        axes = figure.add_subplot(xlabel=x, ylabel=y)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(_PLAIN)
        draw(axes)
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type"]))
    return Chart(title, file.getvalue(), data)


def log_x(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 150 * low else (1,)))
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.xaxis.set_minor_formatter(NullFormatter())


def histogram(title: str, name: str, x: str, **series: np.ndarray) -> Chart:
    """Stack the series, on a logarithmic axis if they span a wide range."""
    values = np.concatenate(list(series.values()))
    low, high = values.min(), values.max()
    wide = low > 0 and high > 40 * low
    bins = int(np.clip(2 * np.sqrt(len(values)), 8, _MAX_BINS))
    if wide:
        edges = np.geomspace(low, high, bins + 1)
    elif values.dtype.kind in "iu":
        step = (high - low) // bins + 1
        edges = np.arange(low, high + step + 1, step) - 0.5
    else:
        edges = np.histogram_bin_edges(values, bins)
    counts = {kind: np.histogram(part, edges)[0] for kind, part in series.items() if len(part)}

    def draw(axes: Axes) -> None:
        below = np.zeros(len(edges) - 1)
        for (kind, count), fill in zip(counts.items(), (COLOURS[0], "#f0c36b"), strict=False):
            axes.stairs(below + count, edges, baseline=below, fill=True, color=fill, label=kind)
            below = below + count
        if len(counts) > 1:
            axes.legend()
        if wide:
            log_x(axes)

    frame = pd.DataFrame({"from": edges[:-1], "to": edges[1:], **counts})
    return chart(title, Data(name, frame), draw, x, "Objects")


def curve(title: str, data: Data, x: str, y: str) -> Chart:
    """The second column of the data against the first."""

    def draw(axes: Axes) -> None:
        across, up = data.frame.iloc[:, 0], data.frame.iloc[:, 1]
        axes.fill_between(across, up, color=COLOURS[0], alpha=0.12, linewidth=0)
        axes.plot(across, up, ".-" if len(up) < 60 else "-", color=COLOURS[0])

    return chart(title, data, draw, x, y)


def bars(title: str, data: Data, x: str) -> Chart:
    """A bar of the second column for each name in the first."""

    def draw(axes: Axes) -> None:
        rows = np.arange(len(data.frame))
        axes.barh(rows, data.frame.iloc[:, 1], color=COLOURS[0])
        axes.set_yticks(rows, [str(name) for name in data.frame.iloc[:, 0]])
        axes.invert_yaxis()

    return chart(title, data, draw, x, "")
