"""Reads RECIPE: a recipe's name, or a pipeline file."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from volproc.errors import VolprocError, unknown
from volproc.io.settings import build_parameters, read_toml
from volproc.recipes import RECIPES


@dataclass(frozen=True)
class Pipeline:
    """A recipe, and whatever a pipeline file sets for it."""

    recipe: str
    model: str | None = None
    channel: int | str | None = None
    name: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)


def read_recipe(recipe: str | os.PathLike[str]) -> Pipeline:
    """Paths in a pipeline file are relative to that file."""
    if str(recipe).lower() in RECIPES:
        return Pipeline(str(recipe).lower())
    path = Path(recipe)
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise unknown("recipe", str(recipe), [*RECIPES, "FILE.toml"])
    content = read_toml(path)
    try:
        pipeline = build_parameters(Pipeline, content)
        if pipeline.recipe.lower() not in RECIPES:
            raise unknown("recipe", pipeline.recipe, RECIPES)
    except VolprocError as error:
        raise VolprocError(f"In {path}: {error}") from error
    model = pipeline.model
    if model not in (None, "starter"):
        model = str(path.parent / Path(str(model)).expanduser())
    # A parameter that names a file ends in _file.
    parameters = {
        key: str(path.parent / Path(value).expanduser())
        if key.lower().endswith("_file") and isinstance(value, str)
        else value
        for key, value in pipeline.parameters.items()
    }
    return replace(pipeline, recipe=pipeline.recipe.lower(), model=model, parameters=parameters)
