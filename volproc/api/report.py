"""The `report` verb."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from volproc.errors import VolprocError
from volproc.io.location import Location
from volproc.reporting.build import result_sections
from volproc.reporting.page import GENERATOR, render
from volproc.reporting.samples import Notes, find_samples


def report(
    stores: Any,
    output: str | os.PathLike[str] = "report.html",
    *,
    name: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write one HTML file on the results of a store, or of several."""
    page = _checked_output(output, overwrite)
    notes = Notes()
    samples = find_samples(stores, name, notes)
    sections = result_sections(samples, notes)
    title = samples[0].name if len(samples) == 1 else f"{len(samples)} stores"
    Location.of(page).write(html := render(title, sections).encode())
    return {
        "output": str(page),
        "bytes": len(html),
        "notes": notes.warnings,
        "failed": notes.failed,
    }


def _checked_output(output: str | os.PathLike[str], overwrite: bool) -> Path:
    page = Location.of(output).path
    if page is None or page.is_dir():
        raise VolprocError(
            f"Cannot write the report to {output}. Give a file, such as report.html."
        )
    if page.exists() and not overwrite:
        with page.open("rb") as file:
            if GENERATOR not in file.read(1024):
                raise VolprocError(f"{page} exists, and is no report. Replace it with --overwrite.")
    return page
