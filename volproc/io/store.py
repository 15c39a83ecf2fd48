"""Where a store keeps its results, and what makes them visible to other programs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from volproc.errors import VolprocError, unknown
from volproc.io.location import Location, Place
from volproc.io.omezarr import is_zarr, zarr_series
from volproc.io.zarr_group import ZarrGroup, find_node

FORMAT_VERSION = 1
IMAGE_JOB = "_image"
"""The name under which ingest keeps its records."""
REJECTED_SUFFIX = "_rejected"
PREDICTIONS = "predictions"


@dataclass(frozen=True)
class Store:
    group: ZarrGroup

    @classmethod
    def open(cls, place: Place, series: int | None = None) -> Store:
        """Open a store. Results of a store with several series lie in the series."""
        location = Location.of(place)
        node = find_node(location)
        if node is None:
            raise VolprocError(f"There is no store at {location}. Check the path.")
        group = ZarrGroup(location, node[0])
        if not {"bioformats2raw.layout", "plate", "well"} & set(group.ome()):
            return cls(group)
        found = zarr_series(location)
        if (series is None and len(found) > 1) or not 0 <= (series or 0) < len(found):
            raise VolprocError(
                f"{location} holds {len(found)} series. Give the path of one, such as {found[0]}."
            )
        return cls(ZarrGroup(found[series or 0], node[0]))

    @classmethod
    def for_output(cls, place: Place, zarr_format: int) -> Store:
        """Name a store to write, without writing. A folder that holds other things is refused."""
        location = Location.of(place)
        if location.is_http:
            raise VolprocError(f"Cannot write to {location}: HTTP is read-only. Give -o STORE.")
        path = location.path
        if path and path.is_file():
            raise VolprocError(f"{location} is a file. Give a new path for the store.")
        node = find_node(location)
        if node and "volproc" in ZarrGroup(location, node[0]).attributes():
            return cls(ZarrGroup(location, node[0]))
        names = [p.name for p in path.glob("*")] if path else location.keys()
        # A run that was killed at its very first write leaves only these.
        if any(name != ".zgroup" and not name.endswith("__lock") for name in names):
            raise VolprocError(
                f"{location} already holds files that volproc did not write. "
                "Give a new or empty folder for the store."
            )
        return cls(ZarrGroup(location, zarr_format))

    @property
    def location(self) -> Location:
        return self.group.location

    def create(self) -> None:
        """Make the groups that records need. A group that exists is left as it is."""
        own = {"volproc": {"format_version": FORMAT_VERSION}}
        self.group.update(lambda attributes: attributes or own)
        (self.group / "volproc").update(lambda attributes: attributes or own)

    def link_to(self, source: Location, start: Location) -> str:
        """How metadata at `start` refers to `source`: relatively, if both are local."""
        if source.path and start.path and source.path.anchor == start.path.anchor:
            return os.path.relpath(source.path, start.path).replace(os.sep, "/") + "/"
        return source.url

    def work(self, name: str) -> Location:
        """The folder of a result's records and intermediate files."""
        return self.location / "volproc" / name

    def labels(self, name: str) -> ZarrGroup:
        return self.group / "labels" / name

    def prediction(self, name: str) -> ZarrGroup:
        return self.group / PREDICTIONS / name

    def table(self, name: str) -> ZarrGroup:
        return self.group / "tables" / name

    def record(self, name: str) -> dict[str, Any] | None:
        """A result's state, parameters and provenance."""
        record = (self.work(name) / "result.json").read_json()
        if record and record["format_version"] > FORMAT_VERSION:
            raise VolprocError(f"{self.location} was written by a newer volproc. Upgrade volproc.")
        return record

    def begun(self) -> list[str]:
        """Every result that was started, finished or not, and `IMAGE_JOB` if it was ingested."""
        return (self.group / "volproc").attributes().get("results", [])

    def finished(self) -> list[str]:
        names = [name for name in self.begun() if name != IMAGE_JOB]
        return [name for name in names if (self.record(name) or {}).get("finished")]

    def choose(self, name: str | None) -> str:
        """Check the name of a finished result. None will do if there is only one."""
        names = self.finished()
        if name in names or (name is None and len(names) == 1):
            return name or names[0]
        if not names or name in self.begun():
            raise VolprocError(
                f"{self.location} has no finished result{f' {name!r}' if name else ''}. "
                "Make one with `volproc run` or `volproc label`, or repeat a command that stopped."
            )
        if name is None:
            raise VolprocError(f"{self.location} holds {', '.join(names)}. Choose one with --name.")
        raise unknown("result", name, names)

    def holds(self, name: str) -> bool:
        """Whether a label image or a table has this name, whoever wrote it."""
        return any(find_node(group.location) for group in (self.labels(name), self.table(name)))

    def set_listed(self, kind: str, names: list[str], listed: bool) -> None:
        """Add names to, or take them from, the list of "labels", "tables" or "results"."""
        group = self.group / ("volproc" if kind == "results" else kind)
        if not listed and not group.attributes():
            return

        def change(attributes: dict[str, Any]) -> dict[str, Any]:
            holder = group.ome(attributes) if kind == "labels" else attributes
            before = holder.get(kind, [])
            after = list(dict.fromkeys(before + names))
            holder = {**holder, kind: [name for name in after if listed or name not in names]}
            return {**attributes, **(group.wrap_ome(holder) if kind == "labels" else holder)}

        group.update(change)

    def retract(self, name: str, tables: list[str]) -> None:
        """Hide a result from viewers, before its files change."""
        self.set_listed("labels", [name], False)
        self.set_listed("tables", tables, False)
        self.labels(name).attributes_file.delete()


def store_holding(image: Location, kind: str) -> Location | None:
    """The store among whose "labels" or `PREDICTIONS` an image is, if it is."""
    owner = image.parent.parent
    return owner if image.parent.name == kind and is_zarr(owner) else None


def check_name(name: str) -> str:
    """A result's name is also the name of its folders."""
    reserved = name.startswith((".", "_")) or name.endswith((REJECTED_SUFFIX, "_regions", ".json"))
    if (
        not 0 < len(name.encode()) <= 100
        or reserved
        or not name.isprintable()
        or {"/", "\\"} & set(name)
    ):
        raise VolprocError(
            f"{name!r} cannot name a result. Use up to 100 characters, with no slash, "
            f"no dot or underscore at the start, and no _rejected, _regions or .json at the end."
        )
    return name
