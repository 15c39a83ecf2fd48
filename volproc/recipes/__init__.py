"""Recipes: named chains of stages, with their parameters.

Each module here is one, with `RESULT_NAME`, a dataclass `Parameters` and `run(request)`. It
may add `NEEDS_MODEL`; `steps(order, image)` and `TRIAL`, which sharpen `plan`; and
`run_collection`, if it takes a whole folder tree at once.
"""

import pkgutil
from importlib import import_module
from types import ModuleType

RECIPES = tuple(
    module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if not module.ispkg
)


def recipe_module(recipe: str) -> ModuleType:
    return import_module(f"{__name__}.{recipe.replace('-', '_')}")
