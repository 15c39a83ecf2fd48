"""`label`: numbers and measures the objects of a mask."""

from collections.abc import Mapping, Sequence
from typing import Any

from volproc.api import verb
from volproc.api.run import carry_out, place_order
from volproc.io.location import Place
from volproc.ops.predict import probabilities_or
from volproc.ops.target import Reading
from volproc.recipes.parts.parameters import Pipeline


@verb
def label(
    source: Any,
    output: Place | None = None,
    *,
    threshold: float = 0.0,
    connectivity: int = 26,
    rules: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    channel: int | str | None = None,
    name: str | None = None,
    region: Any = None,
    mask: Any = None,
    series: int | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
    ngff: str = "0.5",
    **compute: Any,
) -> Any:
    """Label the voxels above `threshold`, with the ids that `scipy.ndimage.label` gives.

    With `rules="blebs"`, planes are opened and objects that break a bleb rule are dropped.
    `parameters` sets single rules, such as `{"min_voxels": 50}`. The rest is as for `run`.

    >>> import numpy as np
    >>> result = label(np.eye(4)[None], connectivity=6)
    >>> result.count, result.labels[0].diagonal().tolist()
    (4, [1, 2, 3, 4])
    """
    chosen = {"threshold": threshold, "connectivity": connectivity, "rules": rules}
    pipeline = Pipeline("objects", parameters=chosen)
    module, order = place_order(pipeline, None, channel, parameters, name, compute)
    reading = Reading(series, axes, voxel_size_um)
    source = probabilities_or(source, order.parameters.threshold, series)
    return carry_out(module, order, source, output, reading, ngff, region, mask)
