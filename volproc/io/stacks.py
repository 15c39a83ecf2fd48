"""Brightfield z-stacks in a tree of animal/section/stack."""

import re
from collections import Counter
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
    found = [(_path_of(part), part) for member in members for part in _positions(member)]
    holders = Counter(path[:-1] for path, _ in found)
    sections = {path[:-1] for path, member in found if not _is_picture(member)}
    placed = []
    for path, member in found:
        folders = path[:-1]
        # All that is left of a folder of planes may be one file. It still belongs to its section.
        if len(folders) > 2 and holders[folders] == 1 and folders[:-1] in sections:
            folders = folders[:-1]
        elif _is_picture(member):
            continue  # a lone picture, such as an overview, is no stack
        placed.append((folders, path[-1] if len(folders) + 1 == len(path) else path[-2], member))
    if not placed:
        raise VolprocError(f"{folder_name} holds single pictures, and no z-stack.")
    one_animal = all(not f or (len(f) == 1 and _SECTION.fullmatch(f[0])) for f, _, _ in placed)
    stacks = []
    for folders, name, member in placed:
        above = (folder_name, *folders) if one_animal or not folders else folders
        *animal, section = above if len(above) > 1 else (*above, "")
        stacks.append(Stack("/".join((*folders, name)), "/".join(animal), section, member))
    return stacks


def _path_of(member: Member) -> tuple[str, ...]:
    parts = tuple(member.name.split("/"))
    # The MIMO authors' microscope keeps a stack's planes in a further folder, named Stack.
    inner = parts[-1].casefold() == "stack" and "".join(parts[-2:-1]).casefold().startswith("stack")
    return parts[:-1] if inner else parts


def _is_picture(member: Member) -> bool:
    return str(member.source).lower().endswith((".png", ".jpg", ".jpeg", ".bmp"))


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
