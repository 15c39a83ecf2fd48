"""Sample sheets: CSV files as people type them, or as spreadsheets save them."""

import csv
import io
import math
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from volproc.errors import VolprocError

MAX_SHEET_BYTES = 2**25
_MAX_TITLE_ROWS = 50
_DELIMITERS = ",;\t"
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FLAGS = dict.fromkeys(("yes", "y", "true", "1", "x"), True)
_FLAGS |= dict.fromkeys(("no", "n", "false", "0"), False)


@dataclass(frozen=True)
class Row:
    """One row of a sheet. An empty cell, or a column that the sheet lacks, reads as None."""

    where: str
    """The file and the line, for messages."""
    cells: dict[str, str]
    """The cells that are not empty, by column name: "Thickness (µm)" is `thickness_um`."""
    decimal_mark: str

    def text(self, column: str) -> str | None:
        return self.cells.get(column)

    def number(self, column: str) -> float | None:
        text = self.cells.get(column)
        if text is None:
            return None
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text.replace(",", "."))):
            raise self.error(column, "Write a plain number, such as 12.5, or leave it empty.")
        if _THOUSANDS.fullmatch(text) and self.decimal_mark not in text:
            whole = re.sub("[.,]", "", text)
            raise self.error(column, f"That can be read two ways. Write {whole} or {text}0.")
        return float(text.replace(",", "."))

    def flag(self, column: str) -> bool | None:
        text = self.cells.get(column)
        if text is not None and text.casefold() not in _FLAGS:
            raise self.error(column, "Write yes or no, or leave it empty.")
        return None if text is None else _FLAGS[text.casefold()]

    def error(self, column: str, fix: str) -> VolprocError:
        return VolprocError(f"{self.where}: {column} is {self.cells.get(column, '')!r}. {fix}")


def column_name(heading: str) -> str:
    """The name by which a heading is known.

    >>> column_name(" Thickness (µm)"), column_name("gridStep-UM")
    ('thickness_um', 'gridstep_um')
    """
    return re.sub(r"[\W_]+", "_", heading.casefold().replace("μ", "u")).strip("_")


def read_sheet(
    path: str | os.PathLike[str], required: Collection[str], optional: Collection[str] = ()
) -> list[Row]:
    """Read the rows under the first line that names every `required` column.

    Commas, semicolons or tabs may part the cells. Title rows and empty rows are passed over.
    Other columns are kept too, unless one looks like a misspelling of an `optional` column.
    """
    delimiter, names, lines = _split(_read_text(Path(path)), required, optional, path)
    for name in filter(None, names):
        if names.count(name) > 1:
            raise VolprocError(f"{path} has two columns named {name!r}. Keep one.")
        meant = get_close_matches(name, set(optional) - set(names), 1, 0.85)
        if meant and name not in (*required, *optional):
            raise VolprocError(
                f"{path} has a column {name!r}. Rename it, to {meant[0]!r} if meant."
            )
    width = max(index for index, name in enumerate(names) if name) + 1
    mark = _decimal_mark([cell for _, cells in lines for cell in cells], delimiter)
    rows = []
    for line, cells in lines:
        where = f"{path}, line {line}"
        if any(cells[width:]):
            raise VolprocError(
                f"{where} has more cells than there are headings. Give every column a heading, "
                f"and put quotes round a cell that holds {delimiter!r}."
            )
        filled = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
        # R writes NA in an empty cell.
        filled = {name: cell for name, cell in filled.items() if cell != "NA" or name in required}
        if missing := [name for name in required if name not in filled]:
            raise VolprocError(f"{where} has no {missing[0]}. Fill it in, or delete the row.")
        rows.append(Row(where, filled, mark))
    if not rows:
        raise VolprocError(f"{path} has no rows under its headings. Add some.")
    return rows


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SHEET_BYTES:
            raise VolprocError(f"{path} is over {MAX_SHEET_BYTES >> 20} MiB. Is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise VolprocError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise VolprocError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _split(
    text: str, required: Collection[str], optional: Collection[str], path: object
) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """Give the delimiter, the columns' names, and the lines below them."""
    known = {name.replace("_", ""): name for name in (*required, *optional)}
    found = []
    try:
        for delimiter in _DELIMITERS:
            for index, (_, cells) in zip(
                range(_MAX_TITLE_ROWS), _lines(text, delimiter), strict=False
            ):
                names = [known.get(n.replace("_", ""), n) for n in map(column_name, cells)]
                if set(required) <= set(names):
                    found.append((len(set(names) & set(known.values())), -index, delimiter, names))
        if not found:
            raise VolprocError(
                f"{path} has no row of headings with {', '.join(required)}. Add one at the top."
            )
        _, above, delimiter, names = max(found, key=lambda option: option[:2])
        return delimiter, names, list(_lines(text, delimiter))[1 - above :]
    except csv.Error as error:
        raise VolprocError(f"Cannot read {path} as CSV: {error}. Check its quotes.") from error


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """The mark that the sheet's clear numbers use, else the one that goes with its delimiter."""
    clear = "".join(c for c in cells if _NUMBER.fullmatch(c) and not _THOUSANDS.fullmatch(c))
    marks = set(clear) & set(".,")
    return marks.pop() if len(marks) == 1 else "," if delimiter == ";" else "."
