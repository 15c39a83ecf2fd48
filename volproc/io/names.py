"""Planes, channels and times, as file names number them. No I/O."""

from __future__ import annotations

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from volproc.errors import VolprocError

_DYES = (
    "dapi|hoechst|e?[gycrb]fp|fitc|tritc|mcherry|tdtomato|to-?pro|iba1|autofluo|red|green|blue"
    "|cy[2357]"
)
_FIELD = re.compile(
    rf"(?P<stage>(?<=z)[+-]?\d+\.\d+)|(?P<dye>(?<![a-z])(?:{_DYES})(?![a-z]))|(?P<number>\d+)",
    re.IGNORECASE,
)
_WORDS = {
    "Z": "z|slice|plane|section|layer",
    "C": "c|ch|chan|channel|w|filter|ex",
    "T": "t|tp|tm|time|timepoint|frame",
}
_LABELS = {axis: re.compile(rf"(?<![a-z])({words})[ _=-]?$") for axis, words in _WORDS.items()}
_TILE = re.compile(r"(\[|^ x |(?<![a-z])(pos|position|tile|series|scene|well|field)[ _-]?)$")
_SUFFIX = re.compile(r"(\.ome)?\.[a-z0-9]+$", re.IGNORECASE)
# Stage positions are measured, so their steps vary a little. A missing plane doubles one.
_MAX_STEP_RATIO = 1.75

Value = int | float | str


def stem(name: str) -> str:
    """A file's name without its suffix, which may be double, as in .ome.tif."""
    return _SUFFIX.sub("", name)


def natural_key(name: str) -> tuple:
    """Sort names as people count.

    >>> sorted(["z10", "Z9", "z1"], key=natural_key)
    ['z1', 'Z9', 'z10']
    """
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


@dataclass(frozen=True)
class Name:
    """A file name as fields, with the texts before, between and after them."""

    file: str
    texts: tuple[str, ...]
    fields: tuple[str, ...]
    values: tuple[Value, ...]

    @classmethod
    def parse(cls, file: str, signed: bool) -> Name:
        text = stem(file)
        texts: list[str] = []
        fields, values, end = [], list[Value](), 0
        for match in _FIELD.finditer(text):
            before, field = text[end : match.start()], match[0]
            if signed and match["number"] and before.lower().endswith(("z-", "z+")):
                before, field = before[:-1], before[-1] + field
            texts.append(before)
            fields.append(field)
            values.append(field if match["dye"] else float(field) if match["stage"] else int(field))
            end = match.end()
        return cls(file, (*texts, text[end:]), tuple(fields), tuple(values))

    @property
    def template(self) -> tuple:
        """What the files of one set share."""
        kind = self.file.lower().rpartition(".")[2][:3]
        return kind, *(text.casefold() for text in self.texts), *map(type, self.values)

    def spell(self, replaced: dict[int, str]) -> str:
        fields = [replaced.get(i, field) for i, field in enumerate(self.fields)]
        return "".join(map("".join, zip(self.texts, [*fields, ""], strict=True)))

    def axis(self, field: int) -> str:
        """What a field counts: Z, C, T, M for a tile or position, or Q if its name does not say."""
        before, after = self.texts[field].casefold(), self.texts[field + 1].casefold()
        if isinstance(self.values[field], str) or re.match(r" ?nm(?![a-z])", after):
            return "C"
        if _TILE.search(before):
            return "M"
        return next((axis for axis, label in _LABELS.items() if label.search(before)), "Q")


@dataclass(frozen=True)
class FileSet:
    """Files that are one image: `fields` says which field of their names counts each axis."""

    names: tuple[Name, ...]
    fields: dict[str, int]
    title: str

    @property
    def files(self) -> list[str]:
        return [name.file for name in self.names]

    @property
    def is_tile(self) -> bool:
        return any(self.names[0].axis(i) == "M" for i in range(len(self.names[0].fields)))

    def values(self, axis: str) -> list[Value]:
        return sorted({name.values[self.fields[axis]] for name in self.names})

    def channel_names(self) -> tuple[str, ...]:
        """The channels' dyes or wavelengths, if the names give them."""
        if "C" not in self.fields:
            return ()
        values = self.values("C")
        if isinstance(values[0], str):
            return tuple(map(str, values))
        return tuple(f"{value} nm" for value in values) if 300 < values[0] < 1000 else ()

    def arrange(self, folder: object) -> list[str]:
        """The files in raster order over the axes, each place filled exactly once."""
        places: dict[tuple, str] = {}
        for name in self.names:
            place = tuple(name.values[field] for field in self.fields.values())
            if places.setdefault(place, name.file) != name.file:
                raise VolprocError(
                    f"{places[place]} and {name.file} in {folder} have the same number. "
                    "Move one of them out of the folder."
                )
        for axis in self.fields.keys() - {"C"}:
            self._check_steps(axis, folder)
        ordered = []
        for place in itertools.product(*map(self.values, self.fields)):
            if place not in places:
                missing = self._like(dict(zip(self.fields.values(), place, strict=True)))
                raise _gap(folder, f"{missing} is missing")
            ordered.append(places[place])
        return ordered

    def _like(self, values: dict[int, Value]) -> str:
        """The name that a file with these values would have."""
        first = self.names[0]
        widths = {i: min(len(name.fields[i]) for name in self.names) for i in values}
        spelled = first.spell({i: str(value).zfill(widths[i]) for i, value in values.items()})
        return spelled + first.file[len(stem(first.file)) :]

    def _check_steps(self, axis: str, folder: object) -> None:
        field = self.fields[axis]
        values: list = self.values(axis)
        steps = [b - a for a, b in itertools.pairwise(values)]
        measured = isinstance(values[0], float) or _rounded(steps)
        limit = _MAX_STEP_RATIO * statistics.median_low(steps) if measured else min(steps)
        for before, after in itertools.pairwise(values):
            if after - before > limit:
                a, b = (
                    next(name.file for name in self.names if name.values[field] == value)
                    for value in (before, after)
                )
                what = "a plane" if measured else self._like({field: before + min(steps)})
                raise _gap(folder, f"{what} is missing, between {a} and {b}")


def _rounded(steps: list[int]) -> bool:
    """Whether whole numbers are an even series of positions, rounded: 0, 17, 33, 50."""
    return min(steps) > 2 and max(steps) - min(steps) == 1


def _gap(folder: object, what: str) -> VolprocError:
    return VolprocError(
        f"The files in {folder} have a gap: {what}. Copy it from the original. "
        "If these files are separate images, put each in a folder of its own."
    )


def find_sets(files: Iterable[str]) -> list[FileSet]:
    """Group file names into images. A file that is like no other is a set of one.

    >>> [found] = find_sets(["a_z10_c1.tif", "a_z9_c1.tif", "a_z9_c2.tif", "a_z10_c2.tif"])
    >>> found.title, list(found.fields), found.arrange("folder")[:2]
    ('a', ['C', 'Z'], ['a_z9_c1.tif', 'a_z10_c1.tif'])
    """
    files = sorted(files, key=natural_key)
    # A hyphen after Z is a minus sign only if some names do without it.
    signed = any(re.search(r"(?<![a-z])z\+?\d", file, re.IGNORECASE) for file in files)
    groups = defaultdict(list)
    for file in files:
        name = Name.parse(file, signed)
        groups[name.template].append(name)
    return [found for names in groups.values() for found in _divide(names)]


def _divide(names: list[Name]) -> list[FileSet]:
    """Split files of one template into images, by the fields that count no axis."""
    first = names[0]
    columns = list(zip(*(name.values for name in names), strict=True))
    varying = [i for i, column in enumerate(columns) if len(set(column)) > 1]

    def rank(i: int) -> tuple:
        """Of fields that go in step, such as a plane number and a clock, the first counts."""
        values: list = sorted(set(columns[i]))
        unlabelled = first.axis(i) == "Q"
        uneven = unlabelled and len({b - a for a, b in itertools.pairwise(values)}) > 1
        return unlabelled, -len(values) if len(values) == len(names) else 0, uneven, -i

    fields: dict[str, int] = {}
    dividing: list[int] = []
    for i in sorted(varying, key=rank):
        counted = [columns[j] for j in (*fields.values(), *dividing)]
        if len(set(zip(*counted, strict=True))) == len(names):
            break
        axis = first.axis(i)
        # A bare number counts planes, unless it comes before the time, as a sample's number does.
        if axis == "Q" and i > fields.get("T", -1):
            axis = "Z"
        if axis in "ZCT" and axis not in fields:
            fields[axis] = i
        else:
            dividing.append(i)
    if dividing:
        parts = defaultdict(list)
        for name in names:
            parts[tuple(name.values[i] for i in dividing)].append(name)
        if len(parts) > 1:
            return [found for part in parts.values() for found in _divide(part)]
    ordered = {axis: fields[axis] for axis in "TCZ" if axis in fields}
    return [FileSet(tuple(names), ordered, _title(first, varying))]


def _title(name: Name, varying: list[int]) -> str:
    """A name without the fields that vary, and without their labels."""
    marked = name.spell(dict.fromkeys(varying, "\0"))
    labels = "|".join(_WORDS.values())
    pattern = rf"[ _-]*((?<![a-z])({labels})[ _=-]?)?\0"
    return re.sub(pattern, "", marked, flags=re.IGNORECASE).strip(" _-.")
