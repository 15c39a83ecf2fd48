"""Bright fractions at one threshold for all the nerves of a report."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

from volproc.ops.profile_tables import HISTOGRAM_SUFFIX
from volproc.ops.result import Result

BRIGHT_SHARE = 0.05


def is_profile(result: Result) -> bool:
    return result.record["identity"]["recipe"] == "nerve-profile"


def _unset(profile: Result) -> list[str]:
    return [c["name"] for c in profile.summary["channels"] if c["bright_threshold"] is None]


def study_thresholds(profiles: Iterable[Result]) -> dict[str, float]:
    """For each channel that was given none, the level that about 5% of all the tissue reaches.

    Each nerve weighs the same, whatever its size.
    """
    shares: dict[str, list[pd.Series]] = {}
    for profile in profiles:
        histogram = profile.read_table(profile.name + HISTOGRAM_SUFFIX)
        for channel, rows in histogram[histogram["channel"].isin(_unset(profile))].groupby(
            "channel"
        ):
            voxels = rows.groupby("intensity_from")["voxels"].sum()
            shares.setdefault(channel, []).append(voxels / voxels.sum())
    thresholds = {}
    for channel, parts in shares.items():
        reached = pd.concat(parts).groupby(level=0).sum()[::-1].cumsum() / len(parts)
        thresholds[channel] = float((reached - BRIGHT_SHARE).abs().idxmin())
    return thresholds


def read_profile(profile: Result, thresholds: dict[str, float]) -> pd.DataFrame:
    """The profile's table, with the bright fractions that it lacks filled in."""
    table, histogram = profile.table, profile.read_table(profile.name + HISTOGRAM_SUFFIX)
    for channel, rows in histogram[histogram["channel"].isin(_unset(profile))].groupby("channel"):
        bright = rows["voxels"].where(rows["intensity_from"] >= thresholds[channel], 0)
        by_bin = bright.groupby(rows["bin"]).sum() / rows.groupby("bin")["voxels"].sum()
        table[f"{channel}_bright_fraction"] = by_bin
    return table


def describe_thresholds(profile: Result, thresholds: dict[str, float]) -> str:
    levels = []
    for channel in profile.summary["channels"]:
        name, given = channel["name"], channel["bright_threshold"]
        levels.append(f"{thresholds.get(name, 0) if given is None else given:g} in {name}")
    text = f"A voxel is bright if it is above the background by at least {', '.join(levels)}."
    if unset := _unset(profile):
        text += (
            f" For {', '.join(unset)}, that is the level that about {BRIGHT_SHARE:.0%} of all the "
            "tissue in this report reaches. To compare between reports, set bright_threshold."
        )
    return text
