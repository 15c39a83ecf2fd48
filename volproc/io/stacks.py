"""Brightfield z-stacks in a tree of animal/section/stack."""

import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.collection import Member, find_members, series_of
from volproc.io.image import Image
from volproc.io.location import Location
from volproc.io.names import stem

MAX_STACK_VOXELS = 2**28

_SECTION = re.compile(r"(s|sec|sect|section|slice|slide)?[ _-]*\d+", re.IGNORECASE)


class Site(msgspec.Struct, frozen=True):
    """A stack's place in a study."""

    name: str
    """Its path within the tree, with no suffix."""
    animal: str
    section: str

    @property
    def own_name(self) -> str:
        """Its name within its section."""
        return self.name.rpartition("/")[2]


class Stack(Site, frozen=True):
    member: Member


def place_stacks(members: Iterable[Member], folder_name: str) -> list[Stack]:
    """Read each member's animal and section from its path.

    Folders above the animal, such as a group, become part of its name. With a single level of
    folders, they are the sections of one animal if all are named like "Section 3", or else animals.
    """
    paths = []
    for member in (part for whole in members for part in _positions(whole)):
        parts = member.name.split("/")
        if len(parts) > 2 and parts[-1].casefold() == "stack":  # as Stereologer saves its planes
            parts.pop()
        paths.append((parts, member))
    one_animal = all(len(p) == 1 or (len(p) == 2 and _SECTION.fullmatch(p[0])) for p, _ in paths)
    stacks = []
    for parts, member in paths:
        folders = [folder_name, *parts[:-1]] if one_animal or len(parts) == 1 else parts[:-1]
        *animal, section = folders if len(folders) > 1 else (*folders, "")
        stacks.append(Stack("/".join(parts), "/".join(animal), section, member))
    return stacks


def _positions(member: Member) -> list[Member]:
    """A microscope's own file may hold a section's stacks. TIFFs are too many to look into."""
    return [member] if str(member.source).lower().endswith((".tif", ".tiff")) else series_of(member)


def find_stacks(place: Path) -> tuple[Path, list[Stack]]:
    """The stacks under a folder, or the one that `place` is, and where their names start from."""
    place = place.resolve()
    members = find_members(place, split_series=False)
    if members is not None:
        return place, place_stacks(members, place.name)
    alone = Member(place.name if place.is_dir() else stem(place.name), Location.of(place))
    return place.parent, place_stacks([alone], place.parent.name)


def stack_shape(image: Image) -> tuple[int, int, int]:
    """(z, y, x). Planes that a file calls frames will do."""
    frames, depth, height, width = image.info.shape
    if frames > 1 and depth > 1:
        raise VolprocError(
            f"{image.name} holds {frames} time points of {depth} planes. Save each as a stack."
        )
    if frames * depth * height * width > MAX_STACK_VOXELS:
        raise VolprocError(
            f"{image.name} has {frames * depth} planes of {width}×{height} px, and a stack may "
            f"hold {MAX_STACK_VOXELS:,} voxels. Save each field of view as a stack."
        )
    return frames * depth, height, width


def stack_channels(image: Image, channel: int | str | None) -> list[int]:
    """Red, green and blue, unless one channel is chosen or the stack has no more."""
    if channel is None and (image.info.rgb or image.info.channels == 3):
        return [0, 1, 2]
    return [image.info.channel_index(channel)]


def read_stack(image: Image, channel: int | str | None = None) -> list[np.ndarray]:
    """Read the `stack_channels`, each as (z, y, x)."""
    shape, whole = stack_shape(image), Box.of(image.info.shape)
    first, *more = stack_channels(image, channel)
    channels = image.read_channels(whole)[:3] if more else [image.read(whole, first)]
    if image.info.dtype.kind == "f" and not all(np.isfinite(c).all() for c in channels):
        raise VolprocError(f"{image.name} holds NaN or infinite pixels. Save it without them.")
    return [values.reshape(shape) for values in channels]
