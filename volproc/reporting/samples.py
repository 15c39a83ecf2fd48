"""The stores of a report, by name, and the rows of a sample sheet that belong to them."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from volproc.errors import VolprocError
from volproc.io.collection import find_stores, without_zarr_suffix
from volproc.io.location import Location
from volproc.io.sheets import Row, read_sheet
from volproc.io.store import Store
from volproc.ops.result import Result, Volume
from volproc.reporting.methods import has_report

_REQUIRED = ("sample", "animal", "group")
_ORIGIN_WORDS = ("origin", "position", "crush_site", "crush", "offset")
_ORIGINS = [word + unit for unit in ("_um", "") for word in _ORIGIN_WORDS]
_MAX_NAMED = 20


@dataclass(frozen=True)
class Sample:
    """A store and its results, or one animal of a best-focus study."""

    name: str
    results: list[Result]
    study_animal: dict[str, Any] | None = None

    @property
    def path(self) -> str:
        store = without_zarr_suffix(self.results[0].store.location.url)
        return f"{store}/{self.study_animal['animal']}" if self.study_animal else store


@dataclass(frozen=True)
class Member:
    """A sample's place in an experiment."""

    sample: Sample
    animal: str
    group: str
    origin_um: float = 0.0
    """The distance from the head at which positions are 0."""


@dataclass
class Notes:
    """What the reader of a report must be told, and the stores that were left out."""

    warnings: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


def find_samples(stores: Any, name: str | None, notes: Notes) -> list[Sample]:
    """Take paths, folders of stores, results, collections, or a list of them."""
    found: dict[Location, list[Result]] = {}
    for given in stores if isinstance(stores, list | tuple) else [stores]:
        if isinstance(given, str | Location | os.PathLike) and not isinstance(given, Result):
            for location in find_stores(given).values():
                try:
                    found[location] = _results_in(Store.open(location), name)
                except VolprocError as error:
                    notes.failed[str(location)] = str(error)
        else:
            for result in _results_of(given):
                known = found.setdefault(result.store.location, [])
                known += [result] * (result not in known and name in (None, result.name))
    found = {location: results for location, results in found.items() if results}
    if not found:
        raise VolprocError(next(iter(notes.failed.values()), "There is no result to report on."))
    names = _short_names([without_zarr_suffix(location.url) for location in found])
    return list(map(Sample, names, found.values()))


def _results_of(made: Any) -> list[Result]:
    if not isinstance(made, Result | Volume) and not hasattr(made, "failures"):
        raise VolprocError(f"Cannot report on a {type(made).__name__}. Give a store or a result.")
    return list(filter(has_report, [made] if isinstance(made, Result) else made.results.values()))


def _results_in(store: Store, name: str | None) -> list[Result]:
    names = store.finished() if name is None and store.finished() else [store.choose(name)]
    results = [result for one in names if has_report(result := Result(store, one))]
    if not results:
        raise VolprocError(
            f"{store.location} holds no objects or profiles, only {', '.join(names)}. "
            "Make some with `volproc run` or `volproc label`."
        )
    return results


def _short_names(paths: Sequence[str]) -> list[str]:
    """The last parts of each path, as few as tell them all apart.

    >>> _short_names(["/s/m1/left", "/s/m2/left"]), _short_names(["/s/a", "/t/b"])
    (['m1/left', 'm2/left'], ['a', 'b'])
    """
    for parts in range(1, max(path.count("/") for path in paths) + 2):
        names = ["/".join(path.split("/")[-parts:]) for path in paths]
        if len(set(names)) == len(names):
            return names
    return [
        f"{name} ({index})" for index, name in enumerate(_short_names(paths[:1]) * len(paths), 1)
    ]


def split_studies(samples: Sequence[Sample]) -> list[Sample]:
    """Put a sample for each of its animals in the place of a best-focus study."""
    split = []
    for sample in samples:
        studies = [result for result in sample.results if result.summary.get("study")]
        if len(studies) > 1:
            raise VolprocError(f"{sample.name} holds several studies. Choose one with --name.")
        for animal in studies[0].summary["animals"] if studies else ():
            prefix = f"{sample.name}/" * (len(samples) > 1)
            split.append(Sample(prefix + animal["animal"], studies, animal))
        split += [sample] * (not studies)
    return split


def read_members(
    sheet: str | os.PathLike[str], samples: list[Sample], notes: Notes
) -> list[Member]:
    rows = read_sheet(sheet, _REQUIRED, _ORIGINS[:1])
    matches = [_matching(row.cells["sample"], samples) for row in rows]
    if lost := [row for row, found in zip(rows, matches, strict=True) if not found]:
        named = "; ".join(f"{row.cells['sample']!r} ({row.where})" for row in lost[:_MAX_NAMED])
        raise VolprocError(
            f"No store matches {named}. The stores are: "
            f"{', '.join(sample.name for sample in samples[:_MAX_NAMED])}"
            f"{', ...' * (len(samples) > _MAX_NAMED)}. Correct the row, or give its store too."
        )
    spellings: dict[tuple[str, str], str] = {}
    members: dict[str, Member] = {}
    for row, (sample, *others) in zip(rows, matches, strict=True):
        if others:
            raise row.error("sample", f"Write {sample.name} or {others[0].name}: it may be either.")
        if sample.name in members:
            raise row.error("sample", "An earlier row has the same one. Keep one of them.")
        animal, group = (
            spellings.setdefault((column, _folded(row.cells[column])), row.cells[column])
            for column in ("animal", "group")
        )
        members[sample.name] = Member(sample, animal, group, _origin_um(row) or 0.0)
    _note_gaps(rows, [sample.name for sample in samples if sample.name not in members], notes)
    return list(members.values())


def _folded(text: str) -> str:
    """Accents can be spelt in two ways, and macOS uses the rarer in file names."""
    return unicodedata.normalize("NFKC", text).casefold()


def _matching(text: str, samples: Sequence[Sample]) -> list[Sample]:
    """By the end of the path. Letter case counts only if it must."""
    end = "/" + without_zarr_suffix(text.replace("\\", "/").removeprefix("./").strip("/"))
    exact = [sample for sample in samples if sample.path.endswith(end) or sample.name == text]
    return exact or [sample for sample in samples if _folded(sample.path).endswith(_folded(end))]


def _origin_um(row: Row) -> float | None:
    stated = [column for column in _ORIGINS if column in row.cells]
    if len(stated) > 1:
        raise row.error(stated[1], f"So is {stated[0]} a position to measure from. Keep one.")
    return row.number(stated[0]) if stated else None


def _note_gaps(rows: Sequence[Row], unlisted: list[str], notes: Notes) -> None:
    if unlisted:
        notes.warnings.append(f"Not in the sample sheet, so not compared: {', '.join(unlisted)}.")
    columns = dict.fromkeys(column for row in rows for column in row.cells)
    if unused := [column for column in columns if column not in (*_REQUIRED, *_ORIGINS)]:
        notes.warnings.append(
            f"These columns of the sample sheet are not used: {', '.join(unused)}. "
            "A position to measure from belongs in origin_um."
        )
    from_head = [row.cells["sample"] for row in rows if _origin_um(row) is None]
    if 0 < len(from_head) < len(rows):
        notes.warnings.append(f"Measured from the head, with no origin_um: {', '.join(from_head)}.")
