"""Recipes: named chains of stages, with their parameters.

A recipe is a module with `RESULT_NAME`, a dataclass `Parameters` and `run(request)`.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType


def _find_recipes() -> tuple[str, ...]:
    """Read, not imported, since a run should load only its own recipe."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    names = [file.stem for file in files if b"\nRESULT_NAME = " in file.read_bytes()]
    return tuple(name.replace("_", "-") for name in names)


RECIPES = _find_recipes()


def recipe_module(recipe: str) -> ModuleType:
    return import_module(f"{__name__}.{recipe.replace('-', '_')}")
