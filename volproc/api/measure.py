"""`measure`: a table of the objects of a label image, whoever made it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from volproc.api import verb
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine
from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.image import Channel
from volproc.io.planes import signal_channel
from volproc.io.sources import open_image
from volproc.kernels.objects import Table, add_sums, measure_objects, plane_sums, stack_rows
from volproc.kernels.runs import Raster, Runs
from volproc.ops.fragments import read_under
from volproc.ops.label import label_grid
from volproc.ops.object_table import public_columns


@verb
def measure(
    labels: Any,
    image: Any = None,
    *,
    channel: int | str | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
    **compute: Any,
) -> pd.DataFrame:
    """Measure each label at each time, keeping its id. With `image`, its intensity too.

    The columns are those of a result's table. Nothing is stored.

    >>> import numpy as np
    >>> measure(np.array([[[7, 7, 0, 2]]]))[["label", "voxels", "x"]].values.tolist()
    [[2.0, 1.0, 3.0], [7.0, 2.0, 0.5]]
    """
    options = Compute(**compute)
    ids = signal_channel(open_image(labels, axes=axes, voxel_size_um=voxel_size_um), None)
    info = ids.image.info
    if info.dtype.kind not in "biu":
        raise VolprocError(f"Labels are whole numbers, not {info.dtype}. Make some with `label`.")
    intensity = None if image is None else signal_channel(open_image(image), channel)
    if intensity and intensity.shape != ids.shape:
        raise VolprocError(
            f"The labels are {ids.shape} on (t, z, y, x), and the image is {intensity.shape}. "
            "Give the image that the labels were made from."
        )
    with start_engine(options) as engine:
        parts = engine.gather(partial(_sums, ids, intensity), label_grid(ids.image, options))
    objects = measure_objects(add_sums(stack_rows(parts)))
    return pd.DataFrame(
        {"label": objects["object"] // ids.shape[0], **public_columns(objects, info)}
    )


def _sums(ids: Channel, intensity: Channel | None, box: Box) -> Table:
    runs = Runs.of_array(ids.read(box), box, Raster(ids.shape))
    pixels = intensity and read_under(intensity, runs, box)
    return plane_sums(runs, runs.value * ids.shape[0] + runs.position[0], pixels, box)  # type: ignore[arg-type]
