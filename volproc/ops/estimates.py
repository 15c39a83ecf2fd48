"""From the neurons found in stacks to counts and estimates for each section and animal."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any

from msgspec import Meta

from volproc.grid import Shape
from volproc.io.design import Design, Plan
from volproc.io.findings import Finding
from volproc.io.names import natural_key
from volproc.kernels.neurons import Neuron
from volproc.kernels.stereology import (
    Disector,
    Frame,
    fractionator,
    gundersen_ce,
    number_weighted_thickness_um,
)

Record = dict[str, Any]


@dataclass(frozen=True)
class Counting:
    """Which of the neurons that were found are counted."""

    frame_px: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    """The side of the centred frame. By default it covers a quarter of the image."""
    guard_planes: Annotated[int, Meta(ge=0, le=1000)] = 1
    """At each end of a stack."""
    smoothness: Annotated[int, Meta(ge=0, le=1)] = 1
    """The class m of the coefficient of error."""
    mixed_shapes: bool = False
    """Stacks differ in size or depth on purpose."""

    def frame(self, shape: Shape) -> Frame:
        return Frame.centred(shape[1], shape[2], self.frame_px)

    def misfit(self, shape: Shape) -> str | None:
        """Why nothing can be counted in a stack of this shape, if that is so."""
        frame = self.frame(shape)
        if min(frame.top, frame.left) < 1:
            return (
                f"is {_describe(shape)}, which leaves no room round a frame of "
                f"{frame.right - frame.left} px to see what crosses it. Lower frame_px."
            )
        if shape[0] <= 2 * self.guard_planes:
            return f"has {shape[0]} planes, and all of them are guards. Lower guard_planes."
        return None


@dataclass
class CountedStack:
    finding: Finding
    design: Design
    status: str = "ok"
    """One of ok, failed and excluded."""
    problem: str | None = None
    frame: Frame | None = None
    planes: range = range(0)
    """Those between the guards."""
    neurons: list[Neuron] = field(default_factory=list)
    in_frame: list[bool] = field(default_factory=list)

    @cached_property
    def counted(self) -> list[bool]:
        pairs = zip(self.neurons, self.in_frame, strict=True)
        return [inside and neuron.plane in self.planes for neuron, inside in pairs]

    @property
    def pixel_area_um2(self) -> float | None:
        _, y_um, x_um = self.finding.voxel_size_um
        stated_um = self.design.pixel_size_um
        return stated_um**2 if stated_um else y_um and x_um and y_um * x_um

    @property
    def z_step_um(self) -> float | None:
        return self.design.z_step_um or self.finding.voxel_size_um[0]

    def unknowns(self) -> list[str]:
        known = {
            "section_interval": self.design.section_interval,
            "grid_step_um": self.design.grid_step_um,
            "pixel_size_um": self.pixel_area_um2,
            "z_step_um": self.z_step_um,
        }
        return [name for name, value in known.items() if not value]

    def disector(self) -> Disector:
        design, pixel_um2, step_um = self.design, self.pixel_area_um2, self.z_step_um
        assert (
            design.section_interval and design.grid_step_um and self.frame and pixel_um2 and step_um
        )
        return Disector(
            sum(self.counted),
            design.section_interval,
            design.grid_step_um * (design.grid_step_y_um or design.grid_step_um),
            self.frame.area_px * pixel_um2,
            len(self.planes) * step_um,
            design.thickness_um,
        )


def count_stacks(findings: Sequence[Finding], plan: Plan, counting: Counting) -> list[CountedStack]:
    """Apply the frame and the guards. A stack unlike most of the study has failed."""
    shapes = Counter(f.shape for f in findings if not f.problem and f.name not in plan.excluded)
    usual = max(shapes, key=lambda shape: (shapes[shape], shape), default=(0, 0, 0))
    stacks = []
    for finding in findings:
        stack = CountedStack(finding, plan.designs[finding.name], problem=finding.problem)
        if not finding.problem:
            if finding.shape != usual and shapes and not counting.mixed_shapes:
                stack.problem = (
                    f"{finding.path} is {_describe(finding.shape)}, and most stacks are "
                    f"{_describe(usual)}. Mend it, or if that is meant, set mixed_shapes=true."
                )
            elif misfit := counting.misfit(finding.shape):
                stack.problem = f"{finding.path} {misfit}"
        if finding.name in plan.excluded or stack.problem:
            stack.status = "excluded" if finding.name in plan.excluded else "failed"
        else:
            stack.frame = frame = counting.frame(finding.shape)
            stack.planes = range(counting.guard_planes, finding.shape[0] - counting.guard_planes)
            stack.neurons = finding.neurons()
            stack.in_frame = [frame.counts(neuron.outline) for neuron in stack.neurons]
        stacks.append(stack)
    return stacks


def _describe(shape: Shape) -> str:
    return f"{shape[0]} planes of {shape[2]}×{shape[1]} px"


def estimate_animals(
    stacks: Sequence[CountedStack], smoothness: int
) -> tuple[list[Record], list[Record]]:
    """A record for each animal, and one for each section, in numeric order."""
    tree: dict[str, dict[str, list[CountedStack]]] = {}
    for stack in sorted(
        stacks, key=lambda s: (natural_key(s.finding.animal), _section_key(s.finding.section))
    ):
        tree.setdefault(stack.finding.animal, {}).setdefault(stack.finding.section, []).append(
            stack
        )
    animals, sections = [], []
    for animal, by_section in tree.items():
        every = [stack for section in by_section.values() for stack in section]
        rows = [{"animal": animal, "section": name, **_tally(s)} for name, s in by_section.items()]
        record = {"animal": animal, "sections": len(rows), **_tally(every), "thickness_um": None}
        reason = _why_no_estimate(every)
        if reason is None:
            disectors = [
                [s.disector() if s.status == "ok" else None for s in section]
                for section in by_section.values()
            ]
            parts = fractionator(disectors)
            for row, part in zip(rows, parts, strict=True):
                row["estimate"] = part
            record["estimate"] = sum(parts)
            record["thickness_um"] = number_weighted_thickness_um(
                [d for section in disectors for d in section if d]
            )
        counts = [row["counted"] for row in rows if row["excluded"] < row["stacks"]]
        ce = gundersen_ce(counts, smoothness)
        record["ce"] = None if record["failed"] or math.isnan(ce) else ce
        record["note"] = reason or _gap_note(list(by_section))
        animals.append(record)
        sections += rows
    return animals, sections


def _section_key(name: str) -> tuple:
    """By number first, so that "Section 2" comes between "section1" and "section3"."""
    return [int(number) for number in re.findall(r"\d+", name)], natural_key(name)


def _tally(stacks: Sequence[CountedStack]) -> Record:
    statuses = Counter(stack.status for stack in stacks)
    return {
        "stacks": len(stacks),
        "failed": statuses["failed"],
        "excluded": statuses["excluded"],
        "found": sum(len(stack.neurons) for stack in stacks),
        "counted": sum(sum(stack.counted) for stack in stacks),
        "estimate": None,
    }


def _why_no_estimate(stacks: Sequence[CountedStack]) -> str | None:
    if failed := [stack.finding.name for stack in stacks if stack.status == "failed"]:
        more = f" and {len(failed) - 1} more" * (len(failed) > 1)
        return f"No estimate: {failed[0]}{more} failed. Mend or exclude what failed."
    used = [stack for stack in stacks if stack.status == "ok"]
    if not used:
        return "No estimate: every stack is excluded."
    missing = list(dict.fromkeys(name for stack in used for name in stack.unknowns()))
    missing += ["thickness_um"] * (not any(stack.design.thickness_um for stack in used))
    if missing:
        return f"No estimate: the design lacks {', '.join(missing)}."
    for stack in used:
        d = stack.disector()
        if d.height_um > (d.thickness_um or math.inf):
            return (
                f"No estimate: the counted planes span {d.height_um:g} µm of a section "
                f"{d.thickness_um:g} µm thick. Check z_step_um and thickness_um."
            )
        if d.frame_area_um2 > d.grid_area_um2 * 1.001:
            return (
                f"No estimate: the frame, {d.frame_area_um2:g} µm², is larger than a cell of the "
                f"grid, {d.grid_area_um2:g} µm². Check pixel_size_um and grid_step_um."
            )
    return None


def _gap_note(sections: list[str]) -> str | None:
    """Unevenly numbered sections hint that one was lost, which would make the total too low."""
    numbers = [re.findall(r"\d+", name) for name in sections]
    if len(sections) < 3 or any(len(found) != 1 for found in numbers):
        return None
    steps = [int(after) - int(before) for (before,), (after,) in pairwise(numbers)]
    if max(steps) < 2 * max(min(steps), 1):
        return None
    at = steps.index(max(steps))
    between = f"between {sections[at]} and {sections[at + 1]}"
    return f"If a section is missing {between}, the estimate is too low."
