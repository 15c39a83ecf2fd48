"""What a report says of a result that has a label image: blebs, objects, cells or neurons."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from volproc.io.store import REJECTED_SUFFIX
from volproc.io.tables import open_table
from volproc.ops.region_table import REGIONS_SUFFIX
from volproc.ops.result import Result
from volproc.reporting import charts
from volproc.reporting.page import Chart, Data, Figures, Group, Part, Table, number
from volproc.reporting.views import Views

_NOUNS = {"blebs": "blebs", "timelapse": "cells", "best-focus": "neurons"}
_SIZES = {
    "volume_um3": ("volume", "µm³"),
    "area_um2": ("area", "µm²"),
    "voxels": ("size", "voxels"),
}
_COLUMNS = {
    *("label", "reason", "t", "z", "y", "x", "y_min", "y_max", "x_min", "x_max"),
    *("planes", "max_drift_px", "mean_drift_px", "mean_intensity", *_SIZES),
}
_REASONS = {
    "min_planes": "too few planes",
    "min_voxels": "too small",
    "max_drift_px": "drifts too far",
}
_SWEEP_STEPS = 80


def noun(recipe: str) -> str:
    return _NOUNS.get(recipe, "objects")


def read_objects(result: Result, suffix: str = "") -> pd.DataFrame:
    """The columns that a report needs, of a table that may have millions of rows."""
    with open_table(result.store.table(result.name + suffix)) as file:
        return file.read([name for name in file.schema_arrow.names if name in _COLUMNS]).to_pandas()


def size_column(objects: pd.DataFrame) -> str:
    return next(name for name in _SIZES if name in objects)


def object_parts(result: Result, overview: Group | None, *, brief: bool) -> list[Part]:
    """`overview` takes the place of the projections."""
    record, kept = result.record, read_objects(result)
    has_rejects = result.name + REJECTED_SUFFIX in record["tables"]
    rejected = read_objects(result, REJECTED_SUFFIX) if has_rejects else kept[:0].assign(reason="")
    views = Views(result, kept, brief=brief)
    by_reason = {
        f"Rejected: {_REASONS.get(reason, reason)} ({number(len(rows))})": rows
        for reason, rows in rejected.groupby("reason")
    }
    parts: list[Part] = [_headline(result, kept), overview or views.overview(), views.close_ups()]
    parts += views.galleries(by_reason)
    if result.name + REGIONS_SUFFIX in record["tables"]:
        regions = result.read_table(result.name + REGIONS_SUFFIX)
        parts.append(Group("By region", [Table(Data("regions", regions))]))
    if brief or not len(kept) + len(rejected):
        return parts
    responses = _responses(pd.concat([kept, rejected]), record["identity"]["parameters"])
    about = "The count if one rule's threshold were moved. A flat curve means a safe choice."
    return [
        *parts,
        Group("Distributions", _distributions(result, kept, rejected), "columns"),
        Group("How the count depends on the rules", responses, "columns", about),
    ]


def _headline(result: Result, kept: pd.DataFrame) -> Figures:
    summary, size = result.summary, size_column(kept)
    values = {noun(result.record["identity"]["recipe"]): result.count}
    if "counted" in summary:
        values["counted by the frame"] = summary["counted"]
    if "rejected" in summary:
        values["rejected by the rules"] = summary["rejected"]
    if "count_by_time" in summary:
        values["a frame, on average"] = np.mean(summary["count_by_time"])
    if len(kept):
        values["median {}, {}".format(*_SIZES[size])] = kept[size].median()
        values["total {}, {}".format(*_SIZES[size])] = kept[size].sum()
    return Figures(values)


def _distributions(result: Result, kept: pd.DataFrame, rejected: pd.DataFrame) -> list[Chart]:
    size = size_column(kept)
    shown = {size: ("Size", "{}, {}".format(*_SIZES[size]).capitalize())}
    if "planes" in kept and kept["planes"].max() > 1:
        shown["planes"] = ("Depth", "Planes")
    if "mean_intensity" in kept:
        shown["mean_intensity"] = ("Brightness", "Mean intensity, as recorded")
    plots = [
        charts.histogram(title, name, x, kept=kept[name].values, rejected=rejected[name].values)
        for name, (title, x) in shown.items()
    ]
    if counts := result.summary.get("count_by_time"):
        frame = pd.DataFrame({"frame": range(len(counts)), "count": counts})
        plots.insert(0, charts.curve("Count over time", Data("by_time", frame), "Frame", "Count"))
    return plots


def _responses(objects: pd.DataFrame, parameters: dict[str, Any]) -> list[Chart]:
    """For each rule, the count at other thresholds while the other rules hold."""
    if "planes" not in objects:  # what best-focus drops is not kept
        return []
    columns = {
        "min_planes": "planes",
        "min_voxels": "voxels",
        "min_area_px": "voxels",
        "max_drift_px": f"{parameters.get('drift', 'max')}_drift_px",
    }
    values = {r: objects[c].to_numpy() for r, c in columns.items() if parameters.get(r) is not None}
    passes = {
        rule: column >= parameters[rule] if rule.startswith("min") else column <= parameters[rule]
        for rule, column in values.items()
    }
    plots = []
    for rule, column in values.items():
        others = np.all([np.ones(len(column), bool), *(passes[r] for r in passes if r != rule)], 0)
        plots.append(_response(rule, parameters[rule], np.sort(column[others])))
    return plots


def _response(rule: str, used: float, ordered: np.ndarray) -> Chart:
    highest = max(2 * used, np.median(ordered) if len(ordered) else 0, 2)
    if rule.startswith("min"):
        thresholds = np.union1d(np.linspace(1, highest, _SWEEP_STEPS).round(), [used])
        counts = len(ordered) - np.searchsorted(ordered, thresholds, "left")
    else:
        thresholds = np.union1d(np.linspace(0, highest, _SWEEP_STEPS + 1), [used])
        counts = np.searchsorted(ordered, thresholds, "right")

    def draw(axes: Axes) -> None:
        axes.plot(thresholds, counts, color=charts.colour(0))
        axes.axvline(used, color=charts.GREY, linestyle=":")
        axes.plot(used, counts[thresholds == used], "o", color=charts.colour(1))
        axes.set_ylim(0, 1.08 * max(counts.max(), 1))

    data = Data(f"count_by_{rule}", pd.DataFrame({rule: thresholds, "count": counts}))
    return charts.chart(f"{rule}: {number(used)} was used", data, draw, rule, "Count")
