"""The sampling design of a stereological study, from parameters and a sample sheet."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Annotated, Any

from msgspec import Meta

from volproc.errors import VolprocError
from volproc.io.settings import build_parameters
from volproc.io.sheets import Row, read_sheet
from volproc.io.stacks import Site

_Length = Annotated[float, Meta(ge=1e-3, le=1e6)]
_PLACES = ("animal", "section", "stack")


@dataclass(frozen=True)
class Design:
    """What the stereologist knows. None is not known."""

    section_interval: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    """Every n-th section was sampled."""
    grid_step_um: _Length | None = None
    """From one stack to the next, along x, and along y unless that is given too."""
    grid_step_y_um: _Length | None = None
    pixel_size_um: _Length | None = None
    z_step_um: _Length | None = None
    thickness_um: _Length | None = None
    """Of the mounted section, as measured."""


DESIGN_NAMES = tuple(field.name for field in fields(Design))


@dataclass(frozen=True)
class Plan:
    """The design at each stack, by its name."""

    designs: dict[str, Design]
    excluded: set[str]
    notes: list[str]


def plan_study(
    stacks: Sequence[Site], common: Design, sheet_file: str | None, exclude: Sequence[str]
) -> Plan:
    """A sheet's row for a stack outranks one for its section, and that one for its animal.

    `exclude` names stacks, or folders of them, by their paths within the tree.
    """
    stated: dict[str, dict[str, Any]] = {stack.name: {} for stack in stacks}
    notes = []
    rows = (
        read_sheet(sheet_file, ["animal"], [*_PLACES[1:], *DESIGN_NAMES, "exclude"])
        if sheet_file
        else []
    )
    if rows and not any(row.cells.keys() & {*DESIGN_NAMES, "exclude"} for row in rows):
        raise VolprocError(
            f"{sheet_file} states no design. Give it some of: {', '.join(DESIGN_NAMES)}, exclude."
        )
    places = _index(stacks) if rows else {}
    set_by: dict[tuple[str, str, int], Row] = {}
    for row in sorted(rows, key=_rank):
        values, matched = _values(row), _match(row, places)
        if not matched:
            place = "/".join(filter(None, map(row.text, _PLACES)))
            if values.get("exclude"):
                raise VolprocError(f"{row.where} excludes {place}, which is no stack. Correct it.")
            notes.append(f"{row.where}: no stack is at {place}, so the row is not used.")
        for stack, (column, value) in product(matched, values.items()):
            first = set_by.setdefault((stack.name, column, _rank(row)), row)
            if first is not row and stated[stack.name][column] != value:
                raise VolprocError(
                    f"{first.where} and {row.where} give {stack.name} two values of {column}. "
                    "Keep one."
                )
            stated[stack.name][column] = value
    excluded = {name for name, values in stated.items() if values.pop("exclude", False)}
    for path in exclude:
        excluded |= _under(path, stacks)
    return Plan({name: replace(common, **v) for name, v in stated.items()}, excluded, notes)


def _rank(row: Row) -> int:
    return ("section" in row.cells) + 2 * ("stack" in row.cells)


def _values(row: Row) -> dict[str, Any]:
    numbers = {name: row.number(name) for name in DESIGN_NAMES if name in row.cells}
    try:
        design = build_parameters(Design, numbers)
    except VolprocError as error:
        raise VolprocError(f"{row.where}: {error}") from error
    values = {name: getattr(design, name) for name in numbers}
    return values if row.flag("exclude") is None else {**values, "exclude": row.flag("exclude")}


def _key(text: str) -> str:
    """Spreadsheets turn 007 into 7, pandas turns 7 into 7.0, and macOS splits accents off."""
    if whole := re.fullmatch(r"0*(\d+)([.,]0+)?", text):
        return whole[1]
    return unicodedata.normalize("NFC", _bare(text)).casefold()


def _bare(name: str) -> str:
    return re.sub(r"\.(ome\.)?(tiff?|zarr|czi|nd2|lif|ims)$", "", name, flags=re.IGNORECASE)


def _spellings(name: str) -> Iterator[str]:
    """A sheet may call "Section 03" that, or 3, and "treated/m1" that, or m1."""
    last = name.rpartition("/")[2]
    numbers = re.findall(r"\d+", last)
    yield from map(_key, (name, last, *(numbers if len(numbers) == 1 else ())))


def _index(stacks: Sequence[Site]) -> dict[tuple[str | None, ...], list[Site]]:
    places: dict[tuple[str | None, ...], list[Site]] = {}
    for stack in stacks:
        below = ({None, *_spellings(name)} for name in (stack.section, stack.own_name))
        for place in product(set(_spellings(stack.animal)), *below):
            places.setdefault(place, []).append(stack)
    return places


def _match(row: Row, places: dict[tuple[str | None, ...], list[Site]]) -> list[Site]:
    given = [row.text(place) for place in _PLACES]
    matched = places.get(tuple(text and _key(text) for text in given), [])
    level = max(index for index, text in enumerate(given) if text)
    meant = sorted({(s.animal, s.section, s.own_name)[: level + 1] for s in matched})
    if len(meant) > 1:
        raise VolprocError(
            f"{row.where} could mean {'/'.join(meant[0])} or {'/'.join(meant[1])}. "
            "Give its animal, section and stack in full."
        )
    return matched


def _under(path: str, stacks: Sequence[Site]) -> set[str]:
    folder = _bare(path.replace("\\", "/").strip("/ ")).casefold() + "/"
    found = {stack.name for stack in stacks if f"{stack.name.casefold()}/".startswith(folder)}
    if not found:
        raise VolprocError(
            f"exclude names {path!r}, which is no stack or folder of this study. "
            f"Give its path within the study's folder, such as {stacks[0].name}."
        )
    return found
