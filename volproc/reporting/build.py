"""Puts the sections of a report together."""

from __future__ import annotations

import os
from collections.abc import Sequence

import pandas as pd

from volproc.errors import VolprocError
from volproc.ops.result import Result
from volproc.reporting.brightness import is_profile, study_thresholds
from volproc.reporting.cohort import measures_of, mismatches
from volproc.reporting.groups import comparison_parts
from volproc.reporting.methods import STARTER_WARNING, methods_parts, uses_starter
from volproc.reporting.objects import object_parts
from volproc.reporting.page import Data, Part, Section, Table, Text
from volproc.reporting.pictures import Contrast
from volproc.reporting.profile import profile_parts, shared_contrasts, staleness
from volproc.reporting.samples import Member, Notes, Sample, read_members, split_studies
from volproc.reporting.stereology import frame_group, study_parts

MAX_FULL_RESULTS = 4
MAX_PICTURED_RESULTS = 120


def build_sections(
    samples: Sequence[Sample],
    sheet: str | os.PathLike[str] | None,
    notes: Notes,
    *,
    allow_mixed: bool,
) -> list[Section]:
    """A section on all the samples if there are several, then one for each result."""
    members = None if sheet is None else read_members(sheet, split_studies(samples), notes)
    differences = mismatches(samples if members is None else [m.sample for m in members])
    if differences and members and not allow_mixed:
        raise VolprocError(
            f"These results were not made alike, so they cannot be compared. "
            f"{' '.join(differences)} Run them again alike, or pass --allow-mixed."
        )
    notes.warnings += [f"These results were not made alike. {text}" for text in differences]
    results = [(sample, result) for sample in samples for result in sample.results]
    profiles = [result for _, result in results if is_profile(result)]
    notes.warnings += filter(None, map(staleness, profiles))
    notes.warnings += [STARTER_WARNING] * any(uses_starter(result) for _, result in results)
    thresholds, contrasts = study_thresholds(profiles), shared_contrasts(profiles)
    brief = len(results) > MAX_FULL_RESULTS and len(samples) > 1
    if len(results) > MAX_PICTURED_RESULTS:
        notes.warnings.append(f"Only the first {MAX_PICTURED_RESULTS} results have pictures.")
    sections = []
    for sample, result in results[:MAX_PICTURED_RESULTS]:
        title = f"{sample.name}: {result.name}"
        warnings = [STARTER_WARNING] * (uses_starter(result) and not brief)
        parts: list[Part] = [Text(w, "warning") for w in warnings + result.summary.get("notes", [])]
        try:
            parts += _parts(result, thresholds, contrasts, brief)
        except VolprocError as error:  # one store that cannot be read does not stop the others
            if len(results) == 1:
                raise
            notes.failed[title] = str(error)
            parts.append(Text(str(error), "warning"))
        sections.append(
            Section(title, _describe(result), parts + methods_parts(result, brief=brief))
        )
    if members or len(samples) > 1 or notes.failed:
        readable = [
            s for s in samples if not any(f"{s.name}: {r.name}" in notes.failed for r in s.results)
        ]
        sections.insert(0, _summary_section(readable, members, thresholds, notes))
    return sections


def _parts(
    result: Result, thresholds: dict[str, float], contrasts: dict[str, Contrast], brief: bool
) -> list[Part]:
    if is_profile(result):
        return profile_parts(result, thresholds, contrasts, brief=brief)
    if result.summary.get("study"):
        return study_parts(result, brief=brief)
    framed = result.record["identity"]["recipe"] == "best-focus"
    return object_parts(result, frame_group(result, brief=brief) if framed else None, brief=brief)


def _summary_section(
    samples: Sequence[Sample],
    members: list[Member] | None,
    thresholds: dict[str, float],
    notes: Notes,
) -> Section:
    if members:
        title, about = "Groups", "From the sample sheet."
        parts = comparison_parts(members, thresholds, notes)
    else:
        title, about = "All stores", "To compare groups, give a sample sheet with --sheet."
        rows = [
            {"sample": sample.name}
            | {
                f"{name} {measure}": value
                for name, measure, value in measures_of(sample, thresholds)
            }
            for sample in split_studies(samples)
        ]
        parts = [Table(Data("samples", pd.DataFrame(rows)))]
    warnings = notes.warnings + [f"Left out {name}: {why}" for name, why in notes.failed.items()]
    return Section(title, about, [*(Text(warning, "warning") for warning in warnings), *parts])


def _describe(result: Result) -> str:
    recipe = result.record["identity"]["recipe"]
    command = "volproc label" if recipe == "objects" else f"volproc run {recipe}"
    return f"Made by {command} on {result.record['finished'][:10]}."
