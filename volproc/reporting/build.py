"""Puts the sections of a report together."""

from __future__ import annotations

from collections.abc import Sequence

from volproc.errors import VolprocError
from volproc.ops.result import Result
from volproc.reporting.methods import STARTER_WARNING, methods_parts, uses_starter
from volproc.reporting.objects import object_parts
from volproc.reporting.page import Part, Section, Text
from volproc.reporting.samples import Notes, Sample

MAX_FULL_RESULTS = 4


def result_sections(samples: Sequence[Sample], notes: Notes) -> list[Section]:
    """A section for each result. One that cannot be read does not stop the others."""
    results = [(sample, result) for sample in samples for result in sample.results]
    brief = len(results) > MAX_FULL_RESULTS and len(samples) > 1
    sections = []
    for sample, result in results:
        title = f"{sample.name}: {result.name}"
        parts: list[Part] = [Text(STARTER_WARNING, "warning")] * uses_starter(result)
        parts += [Text(note, "warning") for note in result.summary.get("notes", ())]
        try:
            parts += _parts(result, brief)
        except VolprocError as error:
            if len(results) == 1:
                raise
            notes.failed[title] = str(error)
            parts.append(Text(str(error), "warning"))
        sections.append(
            Section(title, _describe(result), parts + methods_parts(result, brief=brief))
        )
    return sections


def _parts(result: Result, brief: bool) -> list[Part]:
    return object_parts(result, brief=brief)


def _describe(result: Result) -> str:
    recipe = result.record["identity"]["recipe"]
    command = "volproc label" if recipe == "objects" else f"volproc run {recipe}"
    return f"Made by {command} on {result.record['finished'][:10]}."
