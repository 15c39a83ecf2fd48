"""The attributes of Zarr groups, in both versions of Zarr and of OME-Zarr."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from volproc.errors import VolprocError
from volproc.io.fingerprint import to_json
from volproc.io.location import Location
from volproc.io.zarr_array import Files

NGFF_VERSIONS = {2: "0.4", 3: "0.5"}


def find_node(location: Location) -> tuple[int, dict[str, Any] | None] | None:
    """The Zarr version at `location` and, if it is an array, its metadata. None if not Zarr."""
    if (metadata := (location / "zarr.json").read_json()) is not None:
        return 3, metadata if metadata.get("node_type") == "array" else None
    if (location / ".zgroup").read() is not None:
        return 2, None
    if (metadata := (location / ".zarray").read_json()) is not None:
        return 2, metadata
    return None


@dataclass(frozen=True)
class ZarrGroup:
    location: Location
    zarr_format: int

    def __truediv__(self, name: str) -> ZarrGroup:
        return ZarrGroup(self.location / name, self.zarr_format)

    @property
    def attributes_file(self) -> Location:
        return self.location / ("zarr.json" if self.zarr_format == 3 else ".zattrs")

    def attributes(self) -> dict[str, Any]:
        """Empty if there is no such group."""
        return self._unwrap(self.attributes_file.read_json())

    def ome(self, attributes: dict[str, Any] | None = None) -> dict[str, Any]:
        """The OME metadata, which 0.5 keeps under a key of its own."""
        attributes = self.attributes() if attributes is None else attributes
        return attributes.get("ome", attributes)

    def wrap_ome(self, ome: dict[str, Any]) -> dict[str, Any]:
        """The attributes that hold `ome` in this group's version."""
        return {"ome": {"version": "0.5", **ome}} if self.zarr_format == 3 else ome

    def files(self, attributes: dict[str, Any]) -> Files:
        """The files of a group with these attributes. The one that holds them comes last."""
        if self.zarr_format == 3:
            content = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
            return {self.attributes_file.url: msgspec.json.format(to_json(content))}
        return {
            (self.location / ".zgroup").url: b'{"zarr_format": 2}',
            self.attributes_file.url: msgspec.json.format(to_json(attributes)),
        }

    def update(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Create or change the group, without losing a change that another run makes meanwhile."""
        for _ in range(100):
            before = self.attributes_file.read()
            current = self._unwrap(None if before is None else json.loads(before))
            attributes = change(current)
            if before is not None and attributes == current:
                return
            files = self.files(attributes)
            after = files.pop(self.attributes_file.url)
            for url, data in files.items():
                Location(url).write(data)
            if self.attributes_file.swap(before, after):
                return
        raise VolprocError(f"Cannot update {self.attributes_file}: it keeps changing. Try again.")

    def _unwrap(self, content: dict[str, Any] | None) -> dict[str, Any]:
        content = content or {}
        return content.get("attributes", {}) if self.zarr_format == 3 else content
