"""`evaluate`: checks the request, and hands it to a module under `volproc.api.measures`."""

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from volproc.api import verb
from volproc.api.measures import Request
from volproc.errors import VolprocError, unknown
from volproc.io.settings import build_parameters

MEASURES = ("objects", "best-focus", "ctc")


@verb
def evaluate(
    result: Any,
    truth: Any,
    measure: str = "objects",
    *,
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
    overlay: str | os.PathLike[str] | None = None,
    image: Any = None,
    channel: int | str | None = None,
) -> dict[str, Any]:
    """Score a result against the truth.

    Parameters
    ----------
    result, truth
        For "objects", each is a store, a label image, a mask, an array or ImageJ outlines.
    measure
        "objects", "best-focus" or "ctc".
    name
        Which result to score, if the store holds several.
    settings
        The measure's own options, such as `{"planes": "all"}`.
    overlay
        A PNG file to draw the objects in, on `channel` of `image` or of the result's store.

    Returns
    -------
    dict
        "precision", "recall", "f1" and counts, or "seg", "det" and "op_csb". "text" says the same
        in words.
    """
    if measure not in MEASURES:
        raise unknown("measure", measure, MEASURES)
    picture = None if overlay is None else Path(overlay)
    if picture and (picture.suffix.lower() != ".png" or not picture.parent.is_dir()):
        raise VolprocError(
            f"Cannot write the overlay to {picture}. Name a .png file in a folder that exists."
        )
    inputs = [
        Path(given) for given in (result, truth, image) if isinstance(given, str | os.PathLike)
    ]
    if picture and any(picture.resolve() == path.resolve() for path in inputs):
        raise VolprocError(f"The overlay would replace its own input {picture}. Name another file.")
    module = import_module(f"volproc.api.measures.{measure.replace('-', '_')}")
    chosen = build_parameters(module.Settings, settings)
    request = Request(result, truth, chosen, name, picture, image, channel)
    return {"measure": measure, **module.evaluate(request)}
