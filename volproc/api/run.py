"""`run`: applies a recipe."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from volproc.api import verb
from volproc.api.each import for_each, members_of
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine
from volproc.errors import VolprocError
from volproc.io.collection import Member
from volproc.io.location import Place
from volproc.io.regions import open_regions
from volproc.io.settings import build_parameters
from volproc.io.store import check_name
from volproc.models.file import Model
from volproc.ops.target import Reading, Target
from volproc.recipes import recipe_module
from volproc.recipes.parts.needs import refuse_what_cannot_fit
from volproc.recipes.parts.parameters import Pipeline, read_recipe
from volproc.recipes.parts.request import Order, Request, require_model


@verb
def run(
    recipe: str | os.PathLike[str],
    source: Any,
    output: Place | None = None,
    *,
    model: str | os.PathLike[str] | Model | None = None,
    channel: int | str | None = None,
    parameters: Mapping[str, Any] | None = None,
    name: str | None = None,
    region: Any = None,
    mask: Any = None,
    series: int | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
    ngff: str = "0.5",
    **compute: Any,
) -> Any:
    """Run a recipe on an image, or on each image of a folder tree.

    Parameters
    ----------
    recipe
        "blebs", "best-focus", "timelapse", "nerve-profile", or a pipeline file.
    source
        A path, a URL, or a Zarr, Dask or NumPy array. It is ingested first if it is not Zarr.
    output
        The store to write. Without it, results are added to an OME-Zarr source; another file
        gets NAME.ome.zarr in the current folder, and an array gets a temporary store.
    parameters
        The recipe's parameters, as `--set` gives them.
    region, mask
        Where to work: see `volproc run --help`.
    **compute
        workers, scheduler, cluster, block, device, exact and overwrite, as on the command line.

    Returns
    -------
    Result or Collection
        Both have `count`, `table` and `summary`. A result also has lazy `labels`. A collection
        has `results` and `failures` by name: one bad image does not stop the rest.
    """
    module, order = place_order(read_recipe(recipe), model, channel, parameters, name, compute)
    reading = Reading(series, axes, voxel_size_um)
    return carry_out(module, order, source, output, reading, ngff, region, mask)


def place_order(
    pipeline: Pipeline,
    model: str | os.PathLike[str] | Model | None,
    channel: int | str | None,
    parameters: Mapping[str, Any] | None,
    name: str | None,
    compute: dict[str, Any],
) -> tuple[ModuleType, Order]:
    """Check all that does not depend on the source. What is given here overrides the pipeline."""
    module = recipe_module(pipeline.recipe)
    model = model or pipeline.model
    needs_model = getattr(module, "NEEDS_MODEL", False)
    if model is not None and not needs_model:
        raise VolprocError(f"{pipeline.recipe} uses no model. Leave out --model.")
    return module, Order(
        pipeline.recipe,
        check_name(name or pipeline.name or module.RESULT_NAME),
        build_parameters(module.Parameters, pipeline.parameters, parameters),
        Compute(**compute),
        require_model(pipeline.recipe, model) if needs_model else None,
        pipeline.channel if channel is None else channel,
    )


def find_work(
    module: ModuleType,
    order: Order,
    source: Any,
    output: Place | None,
    reading: Reading,
    region: Any,
    mask: Any,
) -> tuple[list[Member] | None, bool]:
    """The images of a collection, and whether the recipe takes them all at once, as a study."""
    takes_studies = hasattr(module, "run_collection")
    # A study's workers split files into series, as they open thousands of them anyway.
    members = members_of(source, output, reading, split_series=not takes_studies)
    as_study = takes_studies and members is not None
    if as_study and (region is not None or mask is not None):
        raise VolprocError(f"{order.recipe} takes no --region or --mask on a collection.")
    return members, as_study


def carry_out(
    module: ModuleType,
    order: Order,
    source: Any,
    output: Place | None,
    reading: Reading,
    ngff: str,
    region: Any,
    mask: Any,
) -> Any:
    members, as_study = find_work(module, order, source, output, reading, region, mask)
    with start_engine(order.compute) as engine:
        if as_study:
            return module.run_collection(order, engine, source, members, output, reading)

        def run_one(target: Target) -> Any:
            regions = open_regions(target.image, region, mask)
            refuse_what_cannot_fit(order, target, engine)
            return module.run(Request(order, target, engine, regions))

        return for_each(source, members, output, reading, ngff, run_one)
