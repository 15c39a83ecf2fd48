"""The parts of a report, and the one HTML file that they become.

Parts hold plain text, which the template escapes. Nothing in the page is a script or a request.
"""

from __future__ import annotations

import base64
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import pyarrow as pa

from volproc import __version__
from volproc.io.csv_file import write_csv

GENERATOR = b'<meta name="generator" content="volproc'
"""What tells a report from a file of the user's."""
MAX_SHOWN_ROWS = 60


def number(value: Any) -> str:
    """A value as people read it: whole numbers in full, and the rest to three figures.

    >>> [number(value) for value in (1234567, 1234.56, 0.012345, float("nan"), "=1")]
    ['1,234,567', '1,235', '0.0123', '–', '=1']
    """
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, int | float | np.number):
        return "–" if value is None else str(value)
    if not math.isfinite(value):
        return "–"
    return f"{value:,.0f}" if abs(float(value)) >= 99.95 else f"{value:.3g}"


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


@dataclass(frozen=True)
class Data:
    """The tidy table behind a plot or a table."""

    name: str
    frame: pd.DataFrame

    def csv(self) -> bytes:
        table = pa.Table.from_pandas(self.frame, preserve_index=False)
        with tempfile.TemporaryDirectory() as folder:
            write_csv(file := Path(folder, "table.csv"), table.schema, [table])
            return file.read_bytes()


@dataclass(frozen=True)
class Figures:
    """Headline numbers, by what they count."""

    values: dict[str, Any]


@dataclass(frozen=True)
class Text:
    text: str
    style: str = "plain"
    """One of plain, warning and quote."""


@dataclass(frozen=True)
class Table:
    data: Data


@dataclass(frozen=True)
class Facts:
    values: dict[str, Any]


@dataclass(frozen=True)
class Chart:
    title: str
    svg: bytes
    data: Data


@dataclass(frozen=True)
class Picture:
    """An image under vector marks, whose coordinates run from 0 to `size` in (x, y)."""

    url: str
    size: tuple[float, float]
    caption: str = ""
    marks: Sequence[tuple[str, str]] = ()
    """A style and an SVG path."""
    tags: Sequence[tuple[float, float, str]] = ()
    """A text at (x, y)."""
    bar: tuple[float, str] | None = None
    """The scale bar's share of the width, and its text."""
    aspect: float = 1.0
    """Width over height, as shown."""


@dataclass(frozen=True)
class Group:
    """Parts under a heading."""

    title: str
    parts: Sequence[Part]
    layout: str = "stack"
    """One of stack, columns, aside and tiles."""
    about: str = ""


Part = Figures | Text | Table | Facts | Chart | Picture | Group


@dataclass(frozen=True)
class Section:
    title: str
    subtitle: str
    parts: Sequence[Part] = field(default_factory=list)


def tidy_tables(parts: Sequence[Part]) -> Iterator[Data]:
    for part in parts:
        if isinstance(part, Group):
            yield from tidy_tables(part.parts)
        elif isinstance(part, Chart | Table):
            yield part.data


def render(title: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "kind": lambda part: type(part).__name__}
    return environment.get_template("page.html").render(
        title=title,
        sections=sections,
        version=__version__,
        data_url=data_url,
        max_rows=MAX_SHOWN_ROWS,
    )
