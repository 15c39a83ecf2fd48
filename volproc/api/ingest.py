"""`ingest`: converts an image to OME-Zarr."""

from collections.abc import Sequence
from typing import Any

from volproc.api import verb
from volproc.api.each import for_each, members_of
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine
from volproc.errors import VolprocError
from volproc.io.display import name_channels
from volproc.io.image import Image
from volproc.io.location import Place
from volproc.io.omezarr import ZarrImage, open_zarr
from volproc.ops.ingest import ingest_image
from volproc.ops.result import Volume
from volproc.ops.target import Reading, Target, zarr_format_of


@verb
def ingest(
    source: Any,
    output: Place,
    *,
    series: int | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
    channel_names: Sequence[str] | None = None,
    ngff: str = "0.5",
    **compute: Any,
) -> Any:
    """Copy an image into an OME-Zarr store with a pyramid, and give it as a lazy `Volume`.

    A folder tree of images gives a `Collection`, with a store for each under `output`.
    `channel_names` replace the source's. Giving them for a finished store copies nothing again.
    """
    options, reading = Compute(**compute), Reading(series, axes, voxel_size_um)
    with start_engine(options) as engine:

        def ingest_one(target: Target) -> Volume:
            image, store = target.image, target.store
            if isinstance(image, ZarrImage) and image.location.is_within(store.location):
                raise VolprocError(
                    f"{image.name} cannot be ingested into itself. Give a new store."
                )
            if zarr_format_of(ngff) < store.group.zarr_format:
                raise VolprocError(f"{store.location} is OME-Zarr 0.5. Give a new store for 0.4.")
            if channel_names is not None:
                _check_names(channel_names, image)
            stored = ingest_image(engine, options, image, store)
            if channel_names is not None:
                name_channels(store.group, channel_names)
                stored = open_zarr(store.location)
            return Volume(stored, store)

        members = members_of(source, output, reading)
        return for_each(source, members, output, reading, ngff, ingest_one)


def _check_names(names: Sequence[str], image: Image) -> None:
    distinct = {name.casefold() for name in names if name.strip()}
    if isinstance(names, str) or not len(names) == len(distinct) == image.info.channels:
        raise VolprocError(
            f"{image.name} has {image.info.channels} channel(s), so {names!r} cannot name them. "
            "Give each one a name of its own, in order."
        )
