"""What the Python verbs give back: lazy views of stores."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.io.image import Image
from volproc.io.omezarr import ZarrImage, open_zarr, resolve_link
from volproc.io.store import REJECTED_SUFFIX, Store

if TYPE_CHECKING:
    import dask.array
    import pandas as pd


class Volume:
    """A lazy image on the axes that it has, in the order TCZYX. Slicing it reads NumPy arrays."""

    def __init__(self, image: Image, store: Store | None = None, keep: object = None) -> None:
        self.image, self.store, self.keep = image, store, keep
        info = image.info
        self.axes: str = info.axes
        self.shape: Shape = info.on_axes(info.shape, info.channels)
        self.ndim = len(self.shape)
        self.dtype = info.dtype
        self.voxel_size_um = info.voxel_size_um
        self.channel_names = info.channel_names

    def __repr__(self) -> str:
        return f"<Volume {self.image.name}: {self.axes} {self.shape} {self.dtype}>"

    def _repr_html_(self) -> str:
        from volproc.ops.notebook import facts_html, thumbnail_html

        results = {"results": self.store.finished()} if self.store else {}
        return facts_html("Volume", self.summary | results, thumbnail_html(self.image))

    def __reduce__(self) -> tuple:
        return Volume, (self.image, self.store)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        if not all(k is ... or isinstance(k, int | np.integer | slice) for k in key):
            raise TypeError("A volume takes integers and slices. For more, use its to_dask().")
        at = key.index(...) if ... in key else len(key)
        key = (*key[:at], *[slice(None)] * (self.ndim - len(key) + (... in key)), *key[at + 1 :])
        picks = [np.asarray(range(size)[k], int) for k, size in zip(key, self.shape, strict=True)]
        if any(not pick.size for pick in picks):
            return np.empty([pick.size for pick in picks if pick.ndim], self.dtype)
        span = {
            axis: (int(p.min()), int(p.max()) + 1) for axis, p in zip(self.axes, picks, strict=True)
        }
        box = Box(*zip(*(span.get(axis, (0, 1)) for axis in "TZYX"), strict=True))
        channels = [self.image.read(box, channel) for channel in range(*span.get("C", (0, 1)))]
        values = np.stack(channels, axis=1).reshape([b - a for a, b in span.values()])
        return values[tuple(slice(None, None, k.step) if isinstance(k, slice) else 0 for k in key)]

    @property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        names = ("axes", "shape", "dtype", "voxel_size_um", "channel_names")
        return {"store": self.image.name, **{name: getattr(self, name) for name in names}}

    def to_dask(self) -> dask.array.Array:
        """The same voxels as a Dask array."""
        import dask.array

        grain = self.image.info.on_axes(self.image.grain, 1)
        chunks = dask.array.core.normalize_chunks("auto", self.shape, None, self.dtype, grain)
        meta = np.empty((0,) * self.ndim, self.dtype)
        return dask.array.from_array(self, chunks, name=False, fancy=False, meta=meta)

    def level(self, level: int) -> Volume:
        """A coarser level of the pyramid."""
        if not isinstance(self.image, ZarrImage) or not 0 <= level < len(self.image.levels):
            raise VolprocError(f"{self.image.name} has no level {level}.")
        return Volume(self.image.level(level), keep=self.keep)

    @property
    def results(self) -> dict[str, Result]:
        """The finished results in this volume's store, by name."""
        store = self.store
        return {name: Result(store, name, self.keep) for name in store.finished()} if store else {}


@dataclass(frozen=True)
class Result:
    """A finished result in a store."""

    store: Store
    name: str
    keep: object = field(default=None, repr=False, compare=False)
    """The temporary folder that holds the store, if it has no other."""

    @cached_property
    def record(self) -> dict[str, Any]:
        """The parameters, provenance and timings, as the store keeps them."""
        return self.store.record(self.store.choose(self.name)) or {}

    @property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"store": str(self.store.location), "name": self.name, **self.record["summary"]}

    @property
    def count(self) -> int:
        """How many objects were kept."""
        if "count" not in self.record["summary"]:
            raise VolprocError(f"The result {self.name!r} counts no objects. See its summary.")
        return self.record["summary"]["count"]

    @property
    def image(self) -> Volume:
        """The image that the result was made from."""
        identity = self.record["identity"]
        place = resolve_link(self.store.location, self.record["provenance"]["image"])
        image = open_zarr(place, axes=identity["axes"])
        image.info = replace(image.info, voxel_size_um=tuple(identity["voxel_size_um"]))
        return Volume(image, self.store, self.keep)

    @property
    def labels(self) -> Volume:
        """The label image, without a channel axis."""
        if not self.record["labels"]:
            raise VolprocError(f"The result {self.name!r} has no label image.")
        image = open_zarr(self.store.labels(self.name).location)
        image.info = replace(image.info, axes=image.info.axes.replace("C", ""))
        return Volume(image, keep=self.keep)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each kept object."""
        return self.read_table(self.name)

    @property
    def rejected(self) -> pd.DataFrame:
        """A row for each dropped object, with the rule that dropped it."""
        return self.read_table(self.name + REJECTED_SUFFIX)

    def read_table(self, name: str, columns: list[str] | None = None) -> pd.DataFrame:
        """Any table of the store, by name."""
        from volproc.io.tables import read_table

        return read_table(self.store.table(name), columns)

    def _repr_html_(self) -> str:
        from volproc.ops.notebook import facts_html, thumbnail_html

        record, picture = self.record, ""
        if "image" in record["provenance"]:
            labels = self.labels.image if record["labels"] else None
            picture = thumbnail_html(self.image.image, record["identity"]["channel"], labels)
        facts = {key: value for key, value in self.summary.items() if key != "text"}
        return facts_html("Result", facts | {"tables": record["tables"]}, picture)

    def __fspath__(self) -> str:
        return str(self.store.location)
