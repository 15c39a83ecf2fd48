"""The `report` verb."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from volproc.api import verb
from volproc.errors import VolprocError
from volproc.io.location import Location
from volproc.reporting.build import build_sections
from volproc.reporting.page import GENERATOR, Section, render, tidy_tables
from volproc.reporting.samples import Notes, find_samples


@verb
def report(
    stores: Any,
    output: str | os.PathLike[str] = "report.html",
    *,
    name: str | None = None,
    sheet: str | os.PathLike[str] | None = None,
    tables: str | os.PathLike[str] | None = None,
    allow_mixed: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write one HTML file, which needs no network, on the results of one store or several.

    Parameters
    ----------
    stores
        A store, a folder of stores, what `run` or `label` gave, or a list of these.
    name
        Which result. By default, all that are finished.
    sheet
        A CSV file with the columns sample, animal and group, and perhaps origin_um. With it, the
        report compares the groups.
    tables
        A folder for the table behind each plot. By default, those of a comparison go to
        OUTPUT_tables, and the others are only in the page.
    allow_mixed
        Compare results of different models or rules, with a warning.
    overwrite
        Replace files even if no earlier report wrote them.

    Returns
    -------
    dict
        The "output", its "tables", the "notes" that it warns of, and what "failed" and why.
    """
    page = _local(output)
    if page.is_dir():
        raise VolprocError(f"{page} is a folder. Give a file to write, such as report.html.")
    repeated = page.exists() and _is_report(page)
    if page.exists() and not (repeated or overwrite):
        raise VolprocError(f"{page} exists, and is no report. Replace it with --overwrite.")
    notes = Notes()
    samples = find_samples(stores, name, notes)
    sections = build_sections(samples, sheet, notes, allow_mixed=allow_mixed)
    folder = page.with_name(f"{page.stem}_tables") if tables is None else _local(tables)
    files = _csv_files(sections if tables is not None else sections[: sheet is not None])
    for file in map(folder.joinpath, files):
        is_sheet = sheet is not None and file == _local(sheet)
        if file.exists() and (is_sheet or not (overwrite or (repeated and tables is None))):
            fix = "Choose another folder with --tables" + ", or pass --overwrite" * (not is_sheet)
            raise VolprocError(f"{file} exists. {fix}.")
    html = render(samples[0].name if len(samples) == 1 else f"{len(samples)} stores", sections)
    Location.of(folder).write_files(files)
    Location.of(page).write(html.encode())
    return {
        "output": str(page),
        "bytes": page.stat().st_size,
        "tables": [str(folder / file) for file in files],
        "notes": notes.warnings,
        "failed": notes.failed,
    }


def _local(place: str | os.PathLike[str]) -> Path:
    path = Location.of(place).path
    if path is None:
        raise VolprocError(f"A report cannot use {place}. Give a path on this machine.")
    return path


def _is_report(page: Path) -> bool:
    with page.open("rb") as file:
        return GENERATOR in file.read(1024)


def _csv_files(sections: Sequence[Section]) -> dict[str, bytes]:
    """By names that any file system takes, and that differ in more than letter case."""
    files: dict[str, bytes] = {}
    for section in sections:
        for data in tidy_tables(section.parts):
            text = f"{section.title} {data.name}".lower()
            stem = re.sub(r"[^a-z0-9]+", "_", text).strip("_")[-150:]
            stem += f"_{len(files)}" * (f"{stem}.csv" in files)
            files[f"{stem}.csv"] = data.csv()
    return files
