"""`train`: checks the request, and hands it to the recipe's module under `volproc.training`.

That module has a dataclass `Settings`, `DEFAULT_MINUTES` and `train(request) -> dict`.
"""

import os
import tempfile
from collections.abc import Iterable, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from volproc.api import verb
from volproc.engine.compute import Compute
from volproc.errors import VolprocError
from volproc.io.settings import build_parameters
from volproc.models.file import Model, load_model
from volproc.recipes import RECIPES
from volproc.recipes.parts.parameters import read_recipe
from volproc.training.budget import Budget

PathLike = str | os.PathLike[str]
MAX_MINUTES = 30 * 24 * 60


@verb
def train(
    recipe: PathLike,
    data: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    minutes: float | None = None,
    start: PathLike | Model | None = None,
    settings: Mapping[str, Any] | None = None,
    channel: int | str | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train a recipe's model on annotated images, and write it to `output`.

    Parameters
    ----------
    recipe
        "blebs", "best-focus", "timelapse", or a pipeline file, whose `[train]` table is read.
    data
        Annotated images, or folders of them.
    minutes
        The budget of the whole call. Without it, the recipe's default applies, unless `settings`
        gives a number of steps or epochs.
    start
        A model to go on from, or "starter".
    workers
        The number of CPU threads. By default, one a core.

    Returns
    -------
    dict
        What was trained on and how it scored. "text" says the same in words.
    """
    if minutes is not None and not 0 < minutes <= MAX_MINUTES:
        raise VolprocError(f"--minutes {minutes:g} must be above 0, and at most {MAX_MINUTES}.")
    if seed < 0 or seed >= 2**63:
        raise VolprocError(f"--seed {seed} must be a whole number from 0, below 2^63.")
    began = Budget.of(0)
    pipeline = read_recipe(recipe)
    if not find_spec(_module_name(pipeline.recipe)):
        trainable = [name for name in RECIPES if find_spec(_module_name(name))]
        raise VolprocError(
            f"{pipeline.recipe} has no model of its own. Train one of: {', '.join(trainable)}."
        )
    paths = [Path(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    for path in paths:
        if not path.exists():
            raise VolprocError(f"There is nothing at {path}. Check the path of the training data.")
    first = None if start is None else load_model(start, pipeline.recipe)

    import torch

    from volproc.models.device import resolve_device
    from volproc.training.request import Request
    from volproc.training.step import cpu_threads

    module = import_module(_module_name(pipeline.recipe))
    chosen = build_parameters(module.Settings, pipeline.train, settings)
    if minutes is None and not (getattr(chosen, "steps", None) or getattr(chosen, "epochs", None)):
        minutes = module.DEFAULT_MINUTES
    budget = Budget() if minutes is None else Budget(began.deadline_s + 60 * minutes)
    device = resolve_device(Compute(workers=workers, device=device).device)
    _check_output(Path(output), overwrite)
    channel = pipeline.channel if channel is None else channel
    request = Request(
        paths, Path(output), chosen, budget, torch.device(device), first, channel, seed, overwrite
    )
    with cpu_threads(workers):
        return {"model": str(output), **module.train(request)}


def _module_name(recipe: str) -> str:
    return f"volproc.training.{recipe.replace('-', '_')}"


def _check_output(output: Path, overwrite: bool) -> None:
    from volproc.training.checkpoint import Checkpoint

    if output.is_dir():
        raise VolprocError(f"{output} is a folder. Give -o a file, such as model.safetensors.")
    if output.suffix.lower() == ".png":
        raise VolprocError(f"{output} is the name of the picture. End -o with .safetensors.")
    if output.exists() and not overwrite and not Checkpoint.beside(output, "").path.exists():
        raise VolprocError(f"{output} exists. Choose another name, or add --overwrite.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise VolprocError(
            f"Cannot write in {output.parent}: {error.strerror}. Choose another place with -o."
        ) from error
