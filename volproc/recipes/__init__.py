"""Recipes: named chains of stages, with their parameters.

A recipe is a module with `RESULT_NAME`, a dataclass `Parameters` and `run(request)`.
"""

from importlib import import_module
from types import ModuleType

RECIPES = ("blebs", "best-focus", "timelapse", "nerve-profile")


def recipe_module(recipe: str) -> ModuleType:
    return import_module(f"{__name__}.{recipe.replace('-', '_')}")
