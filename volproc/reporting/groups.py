"""Compares groups, with the animal as the unit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from volproc.kernels.group_tests import compare_means, holm
from volproc.ops.result import Result
from volproc.reporting import charts
from volproc.reporting.brightness import describe_thresholds, is_profile
from volproc.reporting.cohort import measure_table, position_table
from volproc.reporting.page import Chart, Data, Figures, Group, Part, Table, Text
from volproc.reporting.profile import DISTANCE, profile_measures
from volproc.reporting.samples import Member, Notes

_MAX_PLOTS = 12
_METHODS = (
    "The animal was the unit of analysis: an animal's samples within a group were averaged. Each "
    "group was compared with {} by a two-sided t-test: Welch's where the groups shared no animal, "
    "paired where they shared all, and for partially overlapping samples otherwise. P values were "
    "adjusted by Holm's method across groups, but not across measures."
)


def comparison_parts(
    members: Sequence[Member], thresholds: dict[str, float], notes: Notes
) -> list[Part]:
    groups = list(dict.fromkeys(member.group for member in members))
    samples = measure_table(members, thresholds)
    animals = _by_animal(samples, ["result", "measure"])
    counts = {"groups": len(groups), "animals": len({member.animal for member in members})}
    parts: list[Part] = [Figures(counts | {"samples": len(members)})]
    for name, rows in animals.groupby("result", sort=False):
        having = set(samples["sample"][samples["result"] == name])
        if lacking := [m.sample.name for m in members if m.sample.name not in having]:
            notes.warnings.append(f"{name!r} is compared without {', '.join(lacking)}: not there.")
        plots = [
            _dot_chart(f"{name}_{measure}", measure, values, groups)
            for measure, values in list(rows.groupby("measure", sort=False))[:_MAX_PLOTS]
        ]
        about = "A dot is an animal, a bar is the mean, and lines join the same animal."
        parts.append(Group(f"{name}, by group", plots, "columns", about))
        profiles = [
            (m, r) for m in members for r in m.sample.results if r.name == name and is_profile(r)
        ]
        if profiles:
            parts.append(_along_the_nerve(name, profiles, thresholds, groups))
    if len(tests := _tests(animals, groups)):
        about = f"Each group minus {groups[0]}, the first in the sheet, with a 95% interval."
        parts.append(Group("Differences", [Table(Data("differences", tests))], about=about))
        parts.append(Group("Statistical methods", [Text(_METHODS.format(groups[0]), "quote")]))
    return [*parts, Group("Every sample", [Table(Data("samples", samples))])]


def _by_animal(samples: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    values = samples.dropna(subset="value").groupby([*keys, "group", "animal"], sort=False)["value"]
    return values.agg(samples="size", value="mean").reset_index()


def _tests(animals: pd.DataFrame, groups: list[str]) -> pd.DataFrame:
    tables = []
    for (result, measure), rows in animals.groupby(["result", "measure"], sort=False):
        values = {
            g: part.set_index("animal")["value"].to_dict() for g, part in rows.groupby("group")
        }
        tests = [
            {"result": result, "measure": measure, "group": group, "animals": len(values[group])}
            | {"reference": groups[0], "reference_animals": len(values[groups[0]])}
            | asdict(compare_means(values[groups[0]], values[group]))
            for group in groups[1:]
            if group in values and groups[0] in values
        ]
        if tests:
            tables.append(pd.DataFrame(tests).assign(p_holm=lambda table: holm(table["p"])))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _dot_chart(name: str, measure: str, animals: pd.DataFrame, groups: list[str]) -> Chart:
    def draw(axes: Axes) -> None:
        order, ids = pd.factorize(animals["animal"])
        place = animals["group"].map(groups.index)
        dots = animals.assign(x=place + 0.3 * ((order + 0.5) / len(ids) - 0.5)).sort_values("x")
        for _, own in dots.groupby("animal"):
            axes.plot(own["x"], own["value"], color=charts.GREY, linewidth=0.6, zorder=1)
        for index, group in enumerate(groups):
            own = dots[dots["group"] == group]
            axes.bar(index, own["value"].mean(), 0.6, color=charts.colour(index), alpha=0.2)
            axes.plot(own["x"], own["value"], "o", color=charts.colour(index), markersize=4)
        crowded = sum(map(len, groups)) > 36
        axes.set_xticks(
            range(len(groups)), groups, rotation=30 * crowded, ha="right" if crowded else "center"
        )

    return charts.chart(measure, Data(name, animals), draw, "", "")


def _along_the_nerve(
    name: str,
    profiles: list[tuple[Member, Result]],
    thresholds: dict[str, float],
    groups: list[str],
) -> Group:
    animals = _by_animal(position_table(profiles, thresholds), ["measure", "position_um"])
    x = "Distance from the origin, µm" if any(m.origin_um for m, _ in profiles) else DISTANCE
    measures = {key: text for _, r in profiles for key, text in profile_measures(r).items()}
    plots = [
        _band_chart(title, Data(f"{name}_{measure}_by_position", rows), groups, x, y)
        for measure, (title, y) in measures.items()
        if len(rows := animals[animals["measure"] == measure])
    ]
    about = "The mean of the animals, with its standard error. "
    about += describe_thresholds(profiles[0][1], thresholds)
    return Group(f"{name}, along the nerve", plots, "columns", about)


def _band_chart(title: str, data: Data, groups: list[str], x: str, y: str) -> Chart:
    def draw(axes: Axes) -> None:
        for index, group in enumerate(groups):
            values = data.frame[data.frame["group"] == group].groupby("position_um")["value"]
            mean, error, colour = values.mean(), values.sem(), charts.colour(index)
            axes.fill_between(
                mean.index, mean - error, mean + error, color=colour, alpha=0.18, lw=0
            )
            axes.plot(mean.index, np.asarray(mean), ".-", color=colour, markersize=3)
        axes.update_datalim([(data.frame["position_um"].min(), 0)])
        axes.legend(axes.lines, groups)

    return charts.chart(title, data, draw, x, y)
