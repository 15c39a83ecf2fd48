"""Turns users' TOML files and KEY=VALUE texts into checked dataclasses."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import msgspec

from volproc.errors import VolprocError, unknown
from volproc.io.fingerprint import to_json

Settings = TypeVar("Settings")


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise VolprocError(f"Cannot read {path} as TOML in UTF-8: {error}.") from error


def build_parameters(kind: type[Settings], *layers: Mapping[str, Any] | None) -> Settings:
    """Fill the dataclass `kind` from mappings, of which the later ones win.

    Text is converted to each field's type, and `msgspec.Meta` limits are enforced.

    >>> @dataclasses.dataclass
    ... class Rule:
    ...     min_voxels: int = 100
    >>> build_parameters(Rule, {"min_voxels": 5}, {"Min-Voxels": "10"})
    Rule(min_voxels=10)
    """
    hints = get_type_hints(kind, include_extras=True)
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {}
    for layer in layers:
        for key, value in (layer or {}).items():
            name = key.lower().replace("-", "_")
            if name not in fields:
                raise unknown("parameter", key, fields)
            values[name] = _convert(name, value, hints[name])
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise VolprocError(f"The parameter {name!r} is needed, and is not set.")
    return kind(**values)


def _convert(name: str, value: Any, kind: Any) -> Any:
    if hasattr(value, "tolist") or isinstance(value, Path):
        value = msgspec.json.decode(to_json(value))
    readings = [value]
    if isinstance(value, str):  # from the command line, where a list is 1,2,3 or [1, 2, 3]
        if value.lower() == "none":
            readings.insert(0, None)
        for text in (value, f"[{value}]"):
            with suppress(msgspec.DecodeError):
                readings.append(msgspec.json.decode(text))
    problems = []
    for reading in readings:
        try:
            converted = msgspec.convert(reading, kind, strict=False)
        except msgspec.ValidationError as error:
            problems.append(str(error))
        else:
            if converted == converted:  # not NaN
                return converted
            problems.append("Expected a number")
    raise VolprocError(f"The parameter {name} cannot be {value!r}. {problems[0]}.")


def part_of(kind: type[Settings], whole: object) -> Settings:
    """The dataclass `kind`, filled from the fields of the same names in `whole`."""
    return kind(**{field.name: getattr(whole, field.name) for field in dataclasses.fields(kind)})  # type: ignore[arg-type]
