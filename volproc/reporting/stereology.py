"""What a report says of a best-focus count: frames on the stacks, sections and animals."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from volproc.errors import VolprocError
from volproc.grid import spread_indices
from volproc.io.findings import Finding, read_findings
from volproc.io.image import Image
from volproc.io.stacks import find_stacks, read_stack
from volproc.kernels.neurons import Neuron
from volproc.ops.result import Result
from volproc.ops.target import Reading
from volproc.reporting import charts
from volproc.reporting.page import Chart, Data, Figures, Group, Part, Picture, Table, Text
from volproc.reporting.pictures import Contrast, path_through, picture

_SHOWN_STACKS = 9
_SIDE_PX = 512
_TILE_PX = 96
_ABOUT_FRAMES = (
    "Each stack's darkest pixels. Counted neurons are green, and the others blue: they miss the "
    "frame, touch its red line, or lie in a guard plane."
)


def frame_group(result: Result, *, brief: bool) -> Group:
    """The counting frame on a single stack."""
    (finding,), (row,) = (
        read_findings(result.store, result.name),
        _stacks(result).to_dict("records"),
    )
    stack = _shown(result, result.image.image, finding)
    frames = [_frame_picture(finding, row, result.table["counted"].tolist(), stack)]
    return Group("Counting frame", frames, "columns" if brief else "stack", _ABOUT_FRAMES)


def study_parts(result: Result, *, brief: bool) -> list[Part]:
    summary, stacks, neurons = result.summary, _stacks(result), result.table
    animals = result.read_table(f"{result.name}_animals")
    values = {"neurons found": summary["count"], "counted by the frames": summary["counted"]}
    parts: list[Part] = [
        Figures(values | {"stacks": summary["stacks"], "animals": len(animals)}),
        Group("Animals", [Table(Data("animals", animals))]),
    ]
    if len(bad := stacks[stacks["status"] != "ok"]):
        table = Table(Data("stacks_left_out", bad[["source", "status", "problem"]]))
        parts.append(Group("Stacks that failed or were excluded", [table]))
    parts += _pictures(result, stacks, neurons, 3 if brief else _SHOWN_STACKS)
    plots = [_sections_chart(result.read_table(f"{result.name}_sections"))]
    if len(neurons):
        size, unit = ("area_um2", "µm²") if "area_um2" in neurons else ("voxels", "px")
        neurons = neurons.dropna(subset=size)
        for title, column, x in (("Size", size, f"Area, {unit}"), ("Focus", "plane", "Plane")):
            counted, others = (
                neurons[column][neurons["counted"] == k].values for k in (True, False)
            )
            plots.append(charts.histogram(title, column, x, counted=counted, others=others))
    return [*parts, Group("Distributions", plots, "columns")]


def _stacks(result: Result) -> pd.DataFrame:
    return result.read_table(f"{result.name}_stacks")


def _pictures(
    result: Result, stacks: pd.DataFrame, neurons: pd.DataFrame, count: int
) -> list[Part]:
    findings = {finding.name: finding for finding in read_findings(result.store, result.name)}
    good = stacks[stacks["status"] == "ok"]
    rows = good.iloc[spread_indices(len(good), count)].to_dict("records")
    images = _open_sources(result, {row["source"] for row in rows})
    frames, tiles, missing = [], [], []
    rng = np.random.default_rng(0)
    for row in rows:
        finding = findings[row["source"]]
        counted = neurons["counted"][neurons["source"] == finding.name].tolist()
        stack = _shown(result, images.get(finding.name), finding)
        missing += [finding.name] * (stack is None)
        frames.append(_frame_picture(finding, row, counted, stack))
        found = finding.neurons()
        for index in rng.permutation(len(found))[:2] if stack is not None else ():
            tiles.append(_tile(found[index], counted[index], stack, row))
    warning = f"{len(missing)} stacks have moved or changed, so only their outlines are drawn."
    return [
        *[Text(warning, "warning")] * bool(missing),
        Group("Counting frames", frames, "columns", _ABOUT_FRAMES),
        Group("Neurons", tiles[:16], "tiles", "A random sample, each in its plane of best focus."),
    ]


def _open_sources(result: Result, names: set[str]) -> dict[str, Image]:
    """A study's store holds no pixels, so they come from the folder that it was made from."""
    reading = Reading(**result.record["identity"]["reading"])
    try:
        stacks = find_stacks(Path(result.record["provenance"]["source"]))[1]
        return {s.name: reading.open(s.member.source) for s in stacks if s.name in names}
    except (VolprocError, OSError):
        return {}


def _shown(result: Result, image: Image | None, finding: Finding) -> np.ndarray | None:
    """(z, y, x, colours), in 8 bits."""
    identity = result.record["identity"]
    channels = identity["parameters"].get("channels", [identity["channel"]])
    try:
        planes = image and read_stack(image, channels[0] if len(channels) == 1 else None)
    except VolprocError:
        return None
    if not planes or planes[0].shape != tuple(finding.shape):
        return None
    stack = np.stack(planes, axis=-1)
    stack = stack if stack.dtype == np.uint8 else Contrast.of([stack[:, ::4, ::4]])(stack)
    return stack.repeat(3 // stack.shape[-1], axis=-1)


def _outline(neuron: Neuron, counted: bool, corner_xy: tuple[int, int] = (0, 0)) -> tuple[str, str]:
    points = cv2.approxPolyDP(neuron.outline.astype(np.int32), 0.7, True).reshape(-1, 2)
    return "kept" if counted else "other", path_through(points + 0.5 - corner_xy, closed=True)


def _pixel_um(row: dict[str, Any]) -> tuple[float | None, ...]:
    return (None if pd.isna(row["pixel_size_um"]) else row["pixel_size_um"],) * 2


def _frame_picture(
    finding: Finding, row: dict[str, Any], counted: list[bool], stack: np.ndarray | None
) -> Picture:
    _, height, width = finding.shape
    top, left, bottom, right = (row[f"frame_{side}"] for side in ("top", "left", "bottom", "right"))
    marks = [
        *map(_outline, finding.neurons(), counted),
        ("inclusion", f"M{left:g} {top:g}H{right:g}V{bottom:g}"),
        ("exclusion", f"M{left:g} 0V{bottom:g}H{right:g}V{height}"),
    ]
    shown = np.full((height, width), 90, np.uint8) if stack is None else stack.min(axis=0)
    caption = f"{finding.name}: {sum(counted)} of {len(counted)} counted"
    return picture(shown, caption, _pixel_um(row), marks, max_side_px=_SIDE_PX)


def _tile(neuron: Neuron, counted: bool, stack: Any, row: dict[str, Any]) -> Picture:
    side = min(max(_TILE_PX, int(1.3 * np.ptp(neuron.outline, axis=0).max())), *stack.shape[1:3])
    top, left = (
        int(np.clip(centre - side / 2, 0, size - side))
        for centre, size in zip((neuron.y, neuron.x), stack.shape[1:3], strict=True)
    )
    crop = stack[neuron.plane, top : top + side, left : left + side]
    caption = f"{neuron.area_px:,} px, plane {neuron.plane}"
    return picture(crop, caption, _pixel_um(row), [_outline(neuron, counted, (left, top))])


def _sections_chart(sections: pd.DataFrame) -> Chart:
    def draw(axes: Any) -> None:
        by_animal = sections.groupby("animal", sort=False)["counted"]
        for index, (_, counts) in enumerate(by_animal):
            axes.plot(range(1, len(counts) + 1), counts, ".-", color=charts.colour(index))
        if by_animal.ngroups <= len(charts.COLOURS):
            axes.legend(axes.lines, sections["animal"].unique())
        axes.set_ylim(bottom=0)

    return charts.chart("Count by section", Data("sections", sections), draw, "Section", "Counted")
