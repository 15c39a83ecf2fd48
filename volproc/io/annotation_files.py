"""Finds the images in training data, and pairs each with its annotations by name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from volproc.io.planes import split_plane_name
from volproc.io.rois import ROI_SUFFIXES

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
_IMAGE_SUFFIXES = (".tif", ".tiff", ".czi", ".nd2", ".lif", ".ims", *_PICTURE_SUFFIXES)
_EXTENSIONS = re.compile(
    rf"({'|'.join(map(re.escape, (*_IMAGE_SUFFIXES, *ROI_SUFFIXES, '.ome', '.zarr')))})+$",
    re.IGNORECASE,
)
_ROLE = re.compile(r"[_-](input|truth|mask|rois?|roiset)$", re.IGNORECASE)
_STORE_FILES = ("zarr.json", ".zgroup", ".zarray")


@dataclass
class Pairing:
    """An image, and the files that annotate it. A negative has none."""

    image: Path
    negative: bool
    annotations: list[Path] = field(default_factory=list)


def bare_name(path: Path) -> str:
    """The name that an image and its annotation share.

    >>> bare_name(Path("ON1_Truth.TIF")), bare_name(Path("ON1.ome.zarr"))
    ('ON1', 'ON1')
    """
    return _ROLE.sub("", _EXTENSIONS.sub("", path.name))


def is_outlines(path: Path) -> bool:
    return path.suffix.lower() in ROI_SUFFIXES and not path.is_dir()


def is_annotation(path: Path) -> bool:
    role = _ROLE.search(_EXTENSIONS.sub("", path.name))
    return is_outlines(path) or bool(role and role[1].lower() in ("truth", "mask"))


def list_entries(folder: Path) -> Iterator[Path]:
    """The images, stores and outlines under a folder. Hidden files and strays are passed over."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if _is_entry(path):
            yield path
        elif path.is_dir() and not (
            path.is_symlink() and folder.resolve().is_relative_to(path.resolve())
        ):
            yield from list_entries(path)


def pair_files(data: Sequence[Path]) -> tuple[list[Pairing], list[str], list[str]]:
    """Give the annotated images and negatives, the problems found, and notes."""
    found: dict[Path, bool] = {}
    problems, notes = [], []
    data = [path.absolute() for path in data]
    for given in data:
        if not given.exists():
            problems.append(f"There is nothing at {given}. Check the path.")
        elif given.is_dir() and not _is_entry(given):
            for path in list_entries(given):
                found[path] = _is_negative(path.relative_to(given.parent))
        else:
            for path in (given, *partners(given)):
                found[path] = _is_negative(Path(given.parent.name, path.name))

    images = [
        Pairing(path, negative) for path, negative in found.items() if not is_annotation(path)
    ]
    by_name: dict[str, list[Pairing]] = defaultdict(list)
    for pairing in images:
        by_name[_key(pairing.image)].append(pairing)
    for path in filter(is_annotation, found):
        owners = by_name[_key(path)] or by_name[split_plane_name(_key(path))[0]]
        owners = [owner for owner in owners if owner.image.parent == path.parent] or owners
        if not owners and len(images) == 1 and path in data:
            owners = images  # both were named, so their names need not agree
        if len(owners) == 1:
            owners[0].annotations.append(path)
        elif owners:
            names = " and ".join(str(owner.image) for owner in owners)
            problems.append(f"{path} could annotate {names}. Keep one, with it beside it.")
        else:
            problems.append(f"{path} has no image. Put {bare_name(path)}.tif beside it.")

    usable = []
    for pairing in images:
        image, name = pairing.image, bare_name(pairing.image)
        if not pairing.annotations and (image / "labels" / "truth").is_dir():
            pairing.annotations.append(image / "labels" / "truth")
        if pairing.annotations or pairing.negative:
            usable.append(pairing)
        elif image.with_suffix(".safetensors").exists():
            notes.append(f"Left out {image}, a model's training picture.")
        else:
            problems.append(
                f"{image} has no annotation. Put {name}.zip or {name}_truth.tif beside it, or "
                "move it to a folder named negatives if it has no objects."
            )
    return usable, problems, notes


def _is_entry(path: Path) -> bool:
    if path.is_dir():
        return any((path / name).exists() for name in _STORE_FILES)
    return path.suffix.lower() in (*_IMAGE_SUFFIXES, *ROI_SUFFIXES)


def _is_negative(relative: Path) -> bool:
    return any(part.lower() in ("negative", "negatives") for part in relative.parent.parts)


def _key(path: Path) -> str:
    return bare_name(path).casefold()


def partners(given: Path) -> Iterator[Path]:
    """The files beside a named one that annotate it, or that it annotates."""
    for path in sorted(given.parent.iterdir()):
        if is_annotation(path) != is_annotation(given) and not path.name.startswith("."):
            of_store = given.is_dir() and split_plane_name(_key(path))[0] == _key(given)
            if (of_store or _key(path) == _key(given)) and _is_entry(path):
                yield path
