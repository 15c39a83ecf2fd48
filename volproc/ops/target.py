"""Decides which image a command works on and which store takes its result."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from volproc.engine.claim import needs_work, open_job
from volproc.engine.compute import Compute
from volproc.engine.engine import Engine
from volproc.engine.job import Job
from volproc.errors import VolprocError, unknown
from volproc.io.fingerprint import digest
from volproc.io.image import Channel, Image
from volproc.io.location import Location, Place
from volproc.io.omezarr import ZarrImage, open_zarr
from volproc.io.sources import open_image
from volproc.io.store import IMAGE_JOB, PREDICTIONS, Store, check_name, store_holding
from volproc.io.zarr_group import NGFF_VERSIONS, ZarrGroup
from volproc.ops.ingest import content_fingerprint, ingest_image, pixel_fingerprint
from volproc.ops.result import Result, Volume

Work = Callable[[Job, Channel, str], None]
"""Makes a result from a stored channel and its fingerprint, and calls `Job.finish`."""


@dataclass(frozen=True)
class Reading:
    """How to read a source."""

    series: int | None = None
    axes: str | None = None
    voxel_size_um: Any = None

    def open(self, source: Any) -> Image:
        return open_image(
            source, series=self.series, axes=self.axes, voxel_size_um=self.voxel_size_um
        )


def zarr_format_of(ngff: str | float) -> int:
    formats = {version: number for number, version in NGFF_VERSIONS.items()}
    if str(ngff) not in formats:
        raise unknown("OME-Zarr version", str(ngff), formats)
    return formats[str(ngff)]


def default_output(source: Place) -> Path:
    """Beside nothing of the user's: NAME.ome.zarr in the current folder."""
    name = Location.of(source).name
    return Path(f"{name.removesuffix(Path(name).suffix).removesuffix('.ome')}.ome.zarr")


def _home_of(source: Any, image: ZarrImage) -> Location | None:
    """The store that takes a Zarr image's results when no other is named. A bare array has none."""
    if owner := store_holding(image.location, PREDICTIONS):
        return owner
    if isinstance(source, Volume) and source.store:
        return source.store.location
    home = Location.of(source) if isinstance(source, Place) else image.location
    return None if image.is_bare_array_at(home) else home


@dataclass
class Target:
    """Opening one checks the source and the store, and writes nothing."""

    image: Image
    store: Store
    reading: Reading
    scratch: tempfile.TemporaryDirectory | None = field(default=None, repr=False)
    """Holds the store of an array that was given no output, for as long as its result lives."""

    @classmethod
    def open(cls, source: Any, output: Place | None, reading: Reading, ngff: str = "0.5") -> Target:
        image, zarr_format = reading.open(source), zarr_format_of(ngff)
        home = _home_of(source, image) if isinstance(image, ZarrImage) else None
        if home and (output is None or Location.of(output) == home):
            if home.is_http:
                raise VolprocError(f"{home} is read-only. Give a store to write with -o.")
            scratch = getattr(source, "keep", None)
            return cls(image, Store.open(home, reading.series), reading, scratch)

        scratch = None
        if output is None and isinstance(source, Place):
            output = default_output(source)
        elif output is None:
            scratch = tempfile.TemporaryDirectory(prefix="volproc-")
            output = Path(scratch.name, "result.ome.zarr")
        target = cls(image, Store.for_output(output, zarr_format), reading, scratch)
        record = target.store.record(IMAGE_JOB)
        if record and not isinstance(image, ZarrImage) and reading.voxel_size_um is None:
            if record["identity"]["source"] == pixel_fingerprint(image):
                # A voxel size that was given at ingest still holds.
                target.image = open_image(image, voxel_size_um=record["identity"]["voxel_size_um"])
        elif record and record["finished"] and isinstance(image, ZarrImage):
            shape = open_zarr(output).info.shape
            if shape != image.info.shape:
                raise VolprocError(
                    f"{output} holds an image of another shape than {image.name}. "
                    "Choose another store."
                )
        return target

    def stored_image(self, engine: Engine, compute: Compute) -> ZarrImage:
        """The image in Zarr, ingested now if it must be."""
        if isinstance(self.image, ZarrImage):
            return self.image
        # A block is chosen for the computing, and may be far too small for an image's shards.
        return ingest_image(engine, replace(compute, block=None), self.image, self.store)

    def make(
        self,
        engine: Engine,
        compute: Compute,
        name: str,
        channel: int,
        identity: dict[str, Any],
        work: Work,
        provenance: dict[str, Any] | None = None,
    ) -> Result:
        """Do `work`, unless the store has this very result. `identity` decides the answer."""
        check_name(name)
        image = self.stored_image(engine, compute)
        source = content_fingerprint(image)
        identity = {
            **identity,
            "source": source,
            "channel": channel,
            "axes": image.array.axes,
            "voxel_size_um": image.info.voxel_size_um,
        }
        if needs_work(self.store, name, identity, compute.overwrite):
            link = self.store.link_to(image.location, self.store.location)
            provenance = {"image": link, "source": self.image.name, **(provenance or {})}
            with open_job(engine, compute, self.store, name, identity, provenance) as job:
                if not image.location.is_within(self.store.location):
                    _link_source(self.store.group, link, image)
                work(job, Channel(image, channel), digest(source, channel, image.array.axes))
        return Result(self.store, name, self.scratch)


def _link_source(group: ZarrGroup, link: str, image: ZarrImage) -> None:
    def linked(attributes: dict[str, Any]) -> dict[str, Any]:
        source = {"source": link}
        if "multiscales" not in group.ome(attributes):  # or it opens as its own image
            source["source_axes"] = image.array.axes
        return {**attributes, "volproc": attributes.get("volproc", {}) | source}

    group.update(linked)
