"""`open`: a lazy view of any source."""

from collections.abc import Sequence
from typing import Any

from volproc.api import verb
from volproc.io.location import Location, Place
from volproc.io.omezarr import ZarrImage
from volproc.io.store import Store
from volproc.ops.result import Volume
from volproc.ops.target import Reading


@verb
def open(
    source: Any,
    *,
    series: int | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
) -> Volume:
    """Open an image without reading its pixels. A store's `results` are there by name."""
    image = Reading(series, axes, voxel_size_um).open(source)
    in_store = (
        isinstance(image, ZarrImage)
        and isinstance(source, Place)
        and not image.is_bare_array_at(Location.of(source))
    )
    return Volume(image, Store.open(source, series) if in_store else None)
