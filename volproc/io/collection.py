"""The sources in a folder tree."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from volproc.errors import VolprocError
from volproc.io.fingerprint import digest_files
from volproc.io.location import Location, Place
from volproc.io.names import natural_key
from volproc.io.omezarr import is_zarr, resolve_link, zarr_series
from volproc.io.series import Entry, Series, reading
from volproc.io.sources import is_place
from volproc.io.zarr_group import ZarrGroup, find_node

_ZARR_FILES = {"zarr.json", ".zgroup", ".zarray"}
_SYSTEM_FOLDERS = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}


@dataclass(frozen=True)
class Member:
    """One image of a collection. It is small to pickle."""

    name: str
    """Its place in the tree, with / between folders and no suffix. No two members share one."""
    source: Entry | Location
    """What `open_image` takes. Opening it raises if it is damaged; finding it does not."""

    def fingerprint(self) -> str:
        """Changes when the member's files do. It opens none of them."""
        if isinstance(self.source, Location):
            return self.source.fingerprint()
        with reading(self.source):
            return digest_files(self.source.files)


def find_members(
    source: Any, *, exclude: Iterable[Place] = (), split_series: bool = True
) -> list[Member] | None:
    """The images under a folder, in natural order. None if `source` is one source, not many.

    `exclude` names output folders. With `split_series`, each series of a file is a member.
    """
    if not is_place(source):
        return None
    root = Location.of(source)
    if root.is_http or (root.path and not root.path.is_dir()) or is_zarr(root):
        return None
    skipped = {Location.of(place) for place in exclude} - {root}
    if root.path:
        members = list(_walk(root.path, "", root, skipped, set()))
    else:
        nodes = [n for n in _zarr_nodes(root) if not any(n.is_within(out) for out in skipped)]
        members = [found for node in nodes for found in _store(node, node.relative_to(root), root)]
    if not members or _are_one_source(members, root):
        return None
    members = [replace(member, name=member.name or root.name) for member in members]
    if split_series:
        members = [part for member in members for part in series_of(member)]
    return sorted(_distinct(members), key=lambda member: _tree_key(member.name))


def find_stores(place: Place) -> dict[str, Location]:
    """The stores under a folder, by name, in natural order. A lone store has the name ""."""
    root = Location.of(place)
    nodes = [root] if is_zarr(root) else [] if root.is_http else _zarr_nodes(root)
    stores: dict[str, Location] = {}
    for node in nodes:
        name = without_zarr_suffix(node.relative_to(root))
        series = series_of(Member(name, node))
        stores |= {part.name: Location.of(str(part.source)) for part in series}
    if not stores:
        raise VolprocError(f"There is no store at {place}, or in it. Check the path.")
    return dict(sorted(stores.items(), key=lambda item: _tree_key(item[0])))


def _tree_key(name: str) -> list[tuple]:
    return [natural_key(part) for part in name.split("/")]


def _zarr_nodes(root: Location) -> Iterator[Location]:
    """The outermost Zarr groups and arrays under a folder."""
    if root.path:
        for folder, children, files in os.walk(root.path):
            if is_node := not _ZARR_FILES.isdisjoint(files):
                yield root / Path(folder).relative_to(root.path).as_posix()
            children[:] = [] if is_node else filter(_may_hold_sources, children)
        return
    paths = (key.rpartition("/") for key in root.keys())  # noqa: SIM118
    nodes = {folder for folder, _, file in paths if file in _ZARR_FILES}
    for node in nodes:
        if nodes.isdisjoint(node[: slash.start()] for slash in re.finditer("/", node)):
            yield root / node


def _may_hold_sources(folder: str) -> bool:
    return not (
        folder.startswith(".") or folder.endswith("_annotated") or folder in _SYSTEM_FOLDERS
    )


def without_zarr_suffix(path: str) -> str:
    return re.sub(r"(\.ome)?\.zarr$", "", path, flags=re.IGNORECASE)


def _are_one_source(members: list[Member], root: Location) -> bool:
    """One image in the folder itself, or the tiles of one mosaic, which are its series."""
    entries = [m.source for m in members if isinstance(m.source, Entry) and "/" not in m.name]
    if len(entries) < len(members) or not all(
        root.path in (e.path, e.path.parent) for e in entries
    ):
        return False
    if len(entries) == 1:
        return not members[0].name or entries[0].path.parent == root.path
    return all(entry.is_tile and entry.path == root.path for entry in entries)


def _walk(
    folder: Path, name: str, root: Location, skipped: set[Location], seen: set[Location]
) -> Iterator[Member]:
    from volproc.io import folders  # imports the readers, which a Zarr source does not need

    location = Location.of(folder)
    if location in skipped or location in seen:
        return
    seen.add(location)
    try:
        with reading(folder), os.scandir(folder) as listing:
            is_folder = {entry.name: entry.is_dir() for entry in listing}
    except VolprocError:
        yield Member(name, Entry(folder, "", partial(_open_folder, folder)))
        return
    if _ZARR_FILES & is_folder.keys():
        yield from _store(location, name, root)
        return
    files = folders.image_names(child for child in is_folder if not is_folder[child])
    entries = folders.without_previews(folder, folders.scan(folder, files))
    for entry in entries:
        is_the_folder = len(entries) == 1 and len(entry.files) > 1
        yield Member(name if is_the_folder else _join(name, entry.title or "planes"), entry)
    for child in sorted(is_folder):
        if is_folder[child] and _may_hold_sources(child):
            yield from _walk(folder / child, _join(name, child), root, skipped, seen)


def _open_folder(folder: Path) -> list[Series]:
    from volproc.io import folders

    return [series for entry in folders.scan(folder) for series in entry.open()]


def _store(location: Location, name: str, root: Location) -> Iterator[Member]:
    """A store, unless volproc made it from something else in this tree."""
    try:
        node = find_node(location)
        own = ZarrGroup(location, node[0]).attributes().get("volproc", {}) if node else {}
    except VolprocError:
        own = {}
    if link := own.get("source") or own.get("ingested_from"):
        origin = resolve_link(location, link)
        if origin.is_within(root) and (origin.path is None or origin.path.exists()):
            return
    yield Member(without_zarr_suffix(name), location)


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def series_of(member: Member) -> list[Member]:
    """A member for each of a file's or a store's series, if it has several."""
    source = member.source
    try:
        if isinstance(source, Location):
            places = [place for place in zarr_series(source) if place.is_within(source)]
            parts = [Member(_join(member.name, p.relative_to(source)), p) for p in places]
        elif source.path.is_file():
            parts = [
                Member(
                    _join(member.name, re.sub(r"[^\w.-]+", "_", f"{i} {series.title}".strip())),
                    replace(source, open=partial(_one_series, source, i)),
                )
                for i, series in enumerate(source.open())
            ]
        else:
            parts = []
    except VolprocError:
        parts = []
    return parts if len(parts) > 1 else [member]


def _one_series(entry: Entry, index: int) -> list[Series]:
    return entry.open()[index : index + 1]


def _distinct(members: list[Member]) -> Iterator[Member]:
    """Tell a.tif from a.czi, and from A.tif, which some file systems would take for the same."""
    counts = Counter(member.name.casefold() for member in members)
    used = set(counts)
    for member in sorted(members, key=lambda member: str(member.source)):
        if counts[member.name.casefold()] > 1:
            name = member.name + Path(str(member.source)).suffix.replace(".", "_")
            while name.casefold() in used:
                name += "_"
            used.add(name.casefold())
            member = replace(member, name=name)
        yield member
