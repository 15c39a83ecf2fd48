"""Count and measure objects in whole-organ microscopy, block by block."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from volproc.errors import VolprocError

if TYPE_CHECKING:  # for editors and type checkers
    from volproc.api.bench import bench
    from volproc.api.demo import demo
    from volproc.api.evaluate import evaluate
    from volproc.api.export import export
    from volproc.api.info import info
    from volproc.api.ingest import ingest
    from volproc.api.label import label
    from volproc.api.map_blocks import map_blocks
    from volproc.api.measure import measure
    from volproc.api.open import open
    from volproc.api.plan import plan
    from volproc.api.predict import predict
    from volproc.api.report import report
    from volproc.api.run import run
    from volproc.api.sample import sample
    from volproc.api.status import status
    from volproc.api.train import train
    from volproc.api.verify import verify

__version__ = "0.1.0"
__all__ = [
    "VolprocError",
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
]


def __getattr__(name: str) -> Any:
    """Import a verb on first use, so that `import volproc` does not pay for torch or pandas."""
    if name not in __all__:
        raise AttributeError(f"module 'volproc' has no attribute {name!r}")
    return getattr(import_module(f"volproc.api.{name}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
