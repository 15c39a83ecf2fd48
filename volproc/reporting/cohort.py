"""The tidy tables of an experiment: a row for each sample and measure, and what must not differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from volproc.ops.profile_tables import OBJECTS_SUFFIX, ratio
from volproc.ops.result import Result
from volproc.reporting.brightness import is_profile, read_profile
from volproc.reporting.objects import read_objects, size_column
from volproc.reporting.samples import Member, Sample

_OWN_TO_A_SAMPLE = {"network_plane_px", "points", "head", "max_radius_um", "background", "bin_um"}
_MAX_BINS = 40
_MIN_COVERED_SHARE = 0.25
_MAX_NAMED = 3


def settings_of(identity: dict[str, Any], counting: dict[str, Any] | None = None) -> dict[str, Any]:
    """What must be the same in results that are compared."""
    given = identity["parameters"] | (counting or {})
    settings = {"recipe": identity["recipe"], "model": (identity["model"] or "")[:12] or None}
    settings |= {name: value for name, value in given.items() if name not in _OWN_TO_A_SAMPLE}
    if placed := identity.get("objects"):
        settings |= {f"the objects' {name}": value for name, value in settings_of(placed).items()}
    elif identity["recipe"] != "nerve-profile":
        settings["channel"] = identity["channel"]
        # A rule in voxels is another rule at another voxel size.
        sizes = identity.get("voxel_size_um") or ()
        settings["voxel size"] = [size and float(f"{size:.2g}") for size in sizes]
    return settings


def mismatches(samples: Sequence[Sample]) -> list[str]:
    """Each setting that differs between results of one name, in words."""
    by_result: dict[str, dict[str, dict[str, Any]]] = {}
    for sample in samples:
        for result in sample.results:
            record = result.record
            settings = settings_of(record["identity"], record["provenance"].get("counting"))
            by_result.setdefault(result.name, {})[sample.name] = settings
    found = []
    for name, by_sample in by_result.items():
        for key in dict.fromkeys(key for settings in by_sample.values() for key in settings):
            users: dict[str, list[str]] = {}
            for sample_name, settings in by_sample.items():
                users.setdefault(str(settings.get(key)), []).append(sample_name)
            if len(users) > 1:
                ways = [f"{value} in {_some(names)}" for value, names in users.items()]
                found.append(f"In {name!r}, {key} is {'; '.join(ways)}.")
    return found


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
    return ", ".join(names[:_MAX_NAMED]) + more


def measures_of(sample: Sample, thresholds: dict[str, float]) -> Iterator[tuple[str, str, Any]]:
    """The name of the result, the name of the measure, and its value."""
    for result in sample.results:
        if is_profile(result):
            measures = _nerve_measures(result, read_profile(result, thresholds))
        elif sample.study_animal:
            measures = {name: sample.study_animal[name] for name in ("estimate", "counted")}
            if sample.study_animal["failed"]:
                measures["counted"] = None
        else:
            measures = _object_measures(result)
        for name, value in measures.items():
            yield result.name, name, math.nan if value is None else float(value)


def _object_measures(result: Result) -> dict[str, Any]:
    summary, objects = result.summary, read_objects(result)
    measures: dict[str, Any] = {key: summary[key] for key in ("count", "counted") if key in summary}
    if "count_by_time" in summary:
        measures = {"count_per_frame": np.mean(summary["count_by_time"])}
    size = size_column(objects)
    measures[f"median_{size}"] = objects[size].median() if len(objects) else None
    for region in summary.get("regions", ()):
        measure = "density_per_mm3" if "density_per_mm3" in region else "count"
        measures[f"region_{region['mask_label']}_{measure}"] = region[measure]
    return measures


def _tissue_means(table: pd.DataFrame) -> list[str]:
    return [name for name in table if name.endswith(("_intensity", "_bright_fraction"))]


def _nerve_measures(result: Result, table: pd.DataFrame) -> dict[str, Any]:
    names = ("density_per_mm3", "length_um", "volume_mm3")
    measures = {name: result.summary[name] for name in names if name in result.summary}
    for name in _tissue_means(table):
        weights = table["volume_mm3"].where(table[name].notna())
        measures[name] = ratio((table[name] * weights).sum(), weights.sum())
    return measures


def measure_table(members: Sequence[Member], thresholds: dict[str, float]) -> pd.DataFrame:
    rows = [
        (member.sample.name, member.animal, member.group, *measure)
        for member in members
        for measure in measures_of(member.sample, thresholds)
    ]
    return pd.DataFrame(rows, columns=["sample", "animal", "group", "result", "measure", "value"])


def position_table(
    profiles: Sequence[tuple[Member, Result]], thresholds: dict[str, float]
) -> pd.DataFrame:
    """Each nerve's profile in bins that all share, with 0 at its own origin."""
    bin_um = max(result.record["identity"]["parameters"]["bin_um"] for _, result in profiles)
    bin_um *= math.ceil(max(r.summary["length_um"] for _, r in profiles) / bin_um / _MAX_BINS)
    parts = []
    for member, result in profiles:
        ends = (np.array([0, result.summary["length_um"]]) - member.origin_um) / bin_um
        edges_um = np.arange(math.floor(ends[0]), math.ceil(ends[1]) + 1) * bin_um
        table = _rebin(result, read_profile(result, thresholds), edges_um + member.origin_um)
        table["position_um"] = edges_um[:-1] + bin_um / 2
        covered_um = np.diff(edges_um.clip(*ends * bin_um))
        rows = table[covered_um >= _MIN_COVERED_SHARE * bin_um].melt(
            "position_um", var_name="measure"
        )
        place = {"sample": member.sample.name, "animal": member.animal, "group": member.group}
        parts.append(rows.assign(**place)[[*place, *rows.columns]])
    return pd.concat(parts, ignore_index=True)


def _rebin(result: Result, table: pd.DataFrame, edges_um: np.ndarray) -> pd.DataFrame:
    def total(amounts: pd.Series) -> np.ndarray:
        reached = np.append(0, amounts.fillna(0).cumsum())
        return np.diff(np.interp(edges_um, np.append(0, table["end_um"]), reached))

    columns = {}
    if "count" in table:
        placed = result.read_table(result.name + OBJECTS_SUFFIX, ["distance_um"])["distance_um"]
        counts = np.histogram(placed.dropna(), edges_um)[0]
        columns["density_per_mm3"] = ratio(counts, total(table["counted_volume_mm3"]))
    for name in _tissue_means(table):
        weights = table["volume_mm3"].where(table[name].notna())
        columns[name] = ratio(total(table[name] * weights), total(weights))
    return pd.DataFrame(columns)
