"""What a report says of a nerve's profile."""

from __future__ import annotations

from typing import cast

import cv2
import numpy as np
import pandas as pd

from volproc.io.omezarr import ZarrImage
from volproc.ops.nerve import Nerve
from volproc.ops.profile_tables import OBJECTS_SUFFIX
from volproc.ops.result import Result
from volproc.ops.straighten import read_straightened
from volproc.reporting import charts
from volproc.reporting.brightness import describe_thresholds, read_profile
from volproc.reporting.objects import noun
from volproc.reporting.page import Chart, Data, Figures, Group, Part, Picture, Table, Text, number
from volproc.reporting.pictures import MAX_SIDE_PX, Contrast, outlines, path_through, picture
from volproc.reporting.projections import project, readable_planes

DISTANCE = "Distance from the head, µm"


def object_noun(profile: Result) -> str:
    return noun((profile.record["identity"]["objects"] or {}).get("recipe", ""))


def staleness(profile: Result) -> str | None:
    """A warning, if the store's objects are no longer those that the profile placed."""
    name, placed = profile.summary["objects"], profile.record["identity"]["objects"]
    if (profile.store.record(name or "blebs") or {}).get("identity") == placed:
        return None
    return (
        f"{name or 'blebs'!r} in {profile.store.location.name} was counted after {profile.name!r} "
        "was made. Run nerve-profile again, with --overwrite."
    )


def profile_parts(
    profile: Result, thresholds: dict[str, float], contrasts: dict[str, Contrast], *, brief: bool
) -> list[Part]:
    summary, table = profile.summary, read_profile(profile, thresholds)
    values = {"length, µm": summary["length_um"], "volume, mm³": summary["volume_mm3"]}
    if summary["objects"]:
        values[f"{object_noun(profile)} in the nerve"] = summary["count"]
        values["per mm³"] = summary["density_per_mm3"]
    max_side_px = MAX_SIDE_PX // (2 if brief else 1)
    about = "Maximum projections along the line. A channel has one contrast in all the nerves."
    parts: list[Part] = [
        *[Text(warning, "warning") for warning in [staleness(profile)] if warning],
        Figures(values),
        Group("Tissue and centre line", [_course(profile, max_side_px)]),
        Group("Straightened", _straightened(profile, contrasts, max_side_px), about=about),
    ]
    if brief:
        return parts
    bright = describe_thresholds(profile, thresholds)
    return [
        *parts,
        Group("Along the nerve", _curves(profile, table), "columns", bright),
        Group("By distance from the head", [Table(Data("profile", table))]),
    ]


def _course(profile: Result, max_side_px: int) -> Picture:
    image, nerve = cast(ZarrImage, profile.image.image), Nerve.read(profile.store, profile.name)
    channel = profile.record["identity"]["channel"]
    pixels = project(image, channel, 0, readable_planes(image), max_side_px)
    size_um = image.info.voxel_size_um
    sideways = "plane" in profile.summary["head"] and len(pixels.side) > 1
    plane, axes = (pixels.side, [2, 0]) if sideways else (pixels.top, [2, 1])
    pixel_um = (pixels.factors * np.array(size_um))[axes]
    line = nerve.line.points[:, axes] / pixel_um
    shadow = nerve.solid.mask.max(axis=int(sideways))
    marks = [("other", outlines(shadow, nerve.solid.cell_um[axes] / pixel_um))]
    marks.append(("line", path_through(line)))
    tags = [
        (line[0, 0], line[0, 1], "head"),
        (line[-1, 0], line[-1, 1], f"{number(nerve.line.length_um)} µm"),
    ]
    caption = (
        f"From {'the side' if sideways else 'above'}, with the tissue in blue and the line in "
        "yellow. If the head is at the other end, set head. If the line is wrong, set points."
    )
    shown, down = Contrast.of([plane])(plane), axes[1]
    factors = pixels.factors[down], pixels.factors[2]
    return picture(shown, caption, (size_um[down], size_um[2]), marks, tags, factors, max_side_px)


def _planes(profile: Result) -> dict[str, np.ndarray]:
    names = [channel["name"] for channel in profile.summary["channels"]]
    return dict(zip(names, read_straightened(profile.store, profile.name), strict=True))


def shared_contrasts(profiles: list[Result]) -> dict[str, Contrast]:
    """One for each channel, so that a brighter nerve looks brighter."""
    samples: dict[str, list[np.ndarray]] = {}
    for profile in profiles:
        for name, plane in _planes(profile).items():
            samples.setdefault(name, []).append(
                cv2.resize(plane, (256, 64), interpolation=cv2.INTER_NEAREST)
            )
    return {
        name: Contrast(0, max(Contrast.of(planes).high, 1e-30)) for name, planes in samples.items()
    }


def _straightened(
    profile: Result, contrasts: dict[str, Contrast], max_side_px: int
) -> list[Picture]:
    pixel_um = (profile.summary["straightened_pixel_um"],) * 2
    return [
        picture(
            contrasts[name](plane),
            f"{name}, from the background to {number(contrasts[name].high)} above it.",
            pixel_um,
            tags=[(0, 0, "head")],
            max_side_px=max_side_px,
        )
        for name, plane in _planes(profile).items()
    ]


def profile_measures(profile: Result) -> dict[str, tuple[str, str]]:
    """The columns to plot, each with its title and its axis."""
    measures = {}
    if profile.summary["objects"]:
        measures["density_per_mm3"] = (f"Density of {object_noun(profile)}", "Per mm³")
    for name in (channel["name"] for channel in profile.summary["channels"]):
        measures[f"{name}_intensity"] = (f"{name}: intensity", "Mean, less the background")
        measures[f"{name}_bright_fraction"] = (f"{name}: bright fraction", "Share of the tissue")
    return measures


def _curves(profile: Result, table: pd.DataFrame) -> list[Chart]:
    table = table.assign(area_um2=1e9 * table["volume_mm3"] / (table["end_um"] - table["start_um"]))
    measures = profile_measures(profile) | {"area_um2": ("Cross-section", "Area, µm²")}
    plots = [
        charts.curve(title, Data(column, table[["distance_um", column]]), DISTANCE, y)
        for column, (title, y) in measures.items()
    ]
    if profile.summary["objects"]:
        depths_um = profile.read_table(profile.name + OBJECTS_SUFFIX, ["depth_um"])[
            "depth_um"
        ].dropna()
        if len(depths_um):
            title = f"Depth of {object_noun(profile)}"
            x = "Below the surface, µm"
            plots.insert(1, charts.histogram(title, "depth_um", x, count=depths_um.to_numpy()))
    return plots
