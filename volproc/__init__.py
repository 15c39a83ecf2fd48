"""Count and measure objects in whole-organ microscopy, block by block."""

from importlib import import_module
from typing import Any

from volproc.errors import VolprocError

__version__ = "0.1.0"

# Each verb is the function of that name in the module of that name under `volproc.api`. They are
# imported on first use, so that `import volproc` does not pay for torch or pandas.
_VERBS = (
    "bench",
    "demo",
    "evaluate",
    "export",
    "info",
    "ingest",
    "label",
    "map_blocks",
    "measure",
    "open",
    "plan",
    "predict",
    "report",
    "run",
    "sample",
    "status",
    "train",
    "verify",
)
__all__ = ["VolprocError", *_VERBS]


def __getattr__(name: str) -> Any:
    if name not in _VERBS:
        raise AttributeError(f"module 'volproc' has no attribute {name!r}")
    return getattr(import_module(f"volproc.api.{name}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
