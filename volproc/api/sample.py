"""`sample`: writes planes of a volume, with a model's outlines, to correct in Fiji and train on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from volproc.api import verb
from volproc.api.each import members_of
from volproc.engine.compute import Compute
from volproc.engine.engine import Engine, start_engine
from volproc.errors import VolprocError
from volproc.grid import ceil_div, spread_indices
from volproc.io.annotation_files import bare_name, list_entries
from volproc.io.image import Channel
from volproc.io.location import Location, Place
from volproc.io.planes import count_planes, plane_box, signal_channel, split_plane_name, write_plane
from volproc.io.roi_writer import write_outlines
from volproc.kernels.intensity import is_tissue, summarise_cells
from volproc.models.file import Model, load_model
from volproc.ops.device import find_device
from volproc.ops.foreground import Above, Foreground, Opened
from volproc.ops.ingest import content_fingerprint
from volproc.ops.intensity import survey_tissue
from volproc.ops.target import Reading

MAX_PLANES = 1000
_CANDIDATES_A_PLANE = 3
_MIN_TISSUE_SHARE = 0.1  # of the fullest plane's
_KEPT_CELLS = 2048


@verb
def sample(
    source: Any,
    folder: str | os.PathLike[str],
    *,
    planes: int = 20,
    model: str | os.PathLike[str] | Model | None = None,
    channel: int | str | None = None,
    series: int | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
    **compute: Any,
) -> dict[str, Any]:
    """Write well-spread planes that hold tissue as NAME_z0012.tif, numbered from 0.

    With a blebs `model`, its outlines go beside each as NAME_z0012.zip. Planes that the folder
    already holds are never written again, so a second call adds new ones. The images of a folder
    tree share the `planes` equally, rounded up.

    Returns
    -------
    dict
        "folder", and a list each of the "planes", their "files" and their numbers of "outlines".
    """
    if not isinstance(planes, Integral) or not 1 <= planes <= MAX_PLANES:
        raise VolprocError(f"--planes must be from 1 to {MAX_PLANES}, not {planes}.")
    how, folder, reading = Compute(**compute), Path(folder), Reading(series, axes, voxel_size_um)
    finder = None if model is None else load_model(model, "blebs")
    if folder.is_file() or (
        isinstance(source, Place) and Location.of(folder).is_within(Location.of(source))
    ):
        raise VolprocError(f"Cannot write planes in {folder}. Give a folder outside the source.")
    sources = _by_file_name(source, reading)
    suffix = "" if series is None else f"_series{series}"
    channels = {
        name + suffix: signal_channel(reading.open(one), channel) for name, one in sources.items()
    }
    count = ceil_div(planes, len(channels))
    with start_engine(how) as engine:
        written = [
            plane
            for name, chosen in channels.items()
            for plane in _write_planes(engine, chosen, folder, name, count, finder, how.device)
        ]
    if not written:
        raise VolprocError(f"{folder} already holds every plane of the source with tissue.")
    numbers, files, outlines = map(list, zip(*written, strict=True))
    return {
        "folder": str(folder),
        "planes": numbers,
        "files": files,
        "outlines": finder and outlines,
    }


def _by_file_name(source: Any, reading: Reading) -> dict[str, Any]:
    """Each image of the source, by the name that its planes' files start with."""
    if not (members := members_of(source, None, reading)):
        name = bare_name(Path(Location.of(source).name)) if isinstance(source, Place) else "volume"
        return {name: source}
    names: dict[str, str] = {}
    for member in members:
        other = names.setdefault(member.name.replace("/", "_").casefold(), member.name)
        if other != member.name:
            raise VolprocError(f"{other} and {member.name} would share file names. Rename one.")
    return {member.name.replace("/", "_"): member.source for member in members}


def _write_planes(
    engine: Engine,
    channel: Channel,
    folder: Path,
    name: str,
    count: int,
    model: Model | None,
    device: str,
) -> list[tuple[int, str, int]]:
    """Give each new plane's number, its file and how many outlines it has."""
    entries = list_entries(folder) if folder.is_dir() else ()
    named = [split_plane_name(bare_name(path).casefold()) for path in entries]
    taken = {plane for volume, plane in named if volume == name.casefold() and plane is not None}
    if not (picked := _choose_planes(engine, channel, count, taken)):
        return []
    intensity = survey_tissue(channel, engine.gather).intensity
    blebs = None if model is None else _blebs(engine, model, channel, device)
    volume, written = content_fingerprint(channel.image), []

    def write(found: tuple[int, np.ndarray, np.ndarray | None]) -> None:
        plane, pixels, labels = found
        path, outlines = folder / f"{name}_z{plane:04}.tif", 0
        write_plane(path, pixels, channel.image.info.voxel_size_um, volume, plane, intensity)
        if labels is not None and labels.any():  # Fiji cannot open an empty zip
            outlines = write_outlines(path.with_suffix(".zip"), [(None, labels)])
        written.append((plane, str(path), outlines))

    engine.map(_ReadPlane(channel, blebs), picked, write, gpu=bool(blebs) and device != "cpu")
    return sorted(written)


@dataclass(frozen=True)
class _ReadPlane:
    channel: Channel
    blebs: Foreground | None

    def __call__(self, plane: int) -> tuple[int, np.ndarray, np.ndarray | None]:
        box, labels = plane_box(self.channel.shape, plane), None
        if self.blebs:
            mask = self.blebs.find(box).runs.paint(box, np.uint8)[0, 0]
            labels = cv2.connectedComponents(mask, connectivity=8)[1]
        return plane, self.channel.read(box)[0, 0], labels


def _blebs(engine: Engine, model: Model, channel: Channel, device: str) -> Foreground:
    from volproc.recipes.parts.networks import plan_blebs

    plan = plan_blebs(model, channel.image, [channel.index])
    device = find_device(engine, device)
    predicted = plan.predict(channel.image, engine.gather, device)
    return Opened(Above(Channel(predicted), model.card.threshold))


def _choose_planes(engine: Engine, channel: Channel, count: int, taken: set[int]) -> list[int]:
    """Spread planes evenly over the part of the volume that holds tissue."""
    total = count_planes(channel.shape)
    looked = spread_indices(total, max(_CANDIDATES_A_PLANE * count, 32))
    cells = engine.gather(partial(_cells_of, channel), looked)
    owners = np.repeat(np.arange(len(looked)), list(map(len, cells)))
    tissue = np.bincount(owners, is_tissue(np.concatenate(cells)), len(looked))
    full = tissue >= _MIN_TISSUE_SHARE * tissue.max()
    # Each plane is taken to be like the nearest one that was looked at.
    nearest = np.searchsorted(np.convolve(looked, [0.5, 0.5])[1:-1], np.arange(total))
    free = np.setdiff1d(np.flatnonzero(full[nearest]), list(taken))
    return free[spread_indices(len(free), count)].tolist()


def _cells_of(channel: Channel, plane: int) -> np.ndarray:
    cells = summarise_cells(channel.read(plane_box(channel.shape, plane)))
    return cells[spread_indices(len(cells), _KEPT_CELLS)]
