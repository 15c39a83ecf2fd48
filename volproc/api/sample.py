"""`sample`: writes planes of a volume, with a model's outlines, to correct in Fiji and train on."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from volproc.api import verb
from volproc.engine.compute import Compute
from volproc.engine.engine import Engine, start_engine
from volproc.errors import VolprocError
from volproc.grid import spread_indices
from volproc.io.annotation_files import bare_name, list_entries
from volproc.io.image import Channel
from volproc.io.location import Place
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
    already holds are never written again, so a second call adds new ones.

    Returns
    -------
    dict
        "folder", and a list each of the "planes", their "files" and their numbers of "outlines".
    """
    if not isinstance(planes, numbers.Integral) or not 1 <= planes <= MAX_PLANES:
        raise VolprocError(f"--planes must be from 1 to {MAX_PLANES}, not {planes}.")
    how, folder = Compute(**compute), Path(folder)
    finder = None if model is None else load_model(model, "blebs")
    chosen = signal_channel(Reading(series, axes, voxel_size_um).open(source), channel)
    image = chosen.image
    name = bare_name(Path(source).resolve()) if isinstance(source, Place) else "volume"
    name += "" if series is None else f"_series{series}"
    if folder.is_file() or (
        isinstance(source, str | os.PathLike)
        and folder.resolve().is_relative_to(Path(source).resolve())
    ):
        raise VolprocError(f"Cannot write planes in {folder}. Give a folder outside the source.")
    entries = list_entries(folder) if folder.is_dir() else ()
    named = [split_plane_name(bare_name(path).casefold()) for path in entries]
    taken = {plane for volume, plane in named if volume == name.casefold() and plane is not None}

    with start_engine(how) as engine:
        picked = _choose_planes(engine, chosen, planes, taken)
        if not picked:
            raise VolprocError(f"{folder} already holds every plane of {image.name} with tissue.")
        intensity = survey_tissue(chosen, engine.gather).intensity
        blebs = None if finder is None else _blebs(engine, finder, chosen, how.device)
        volume, counts = content_fingerprint(image), {}
        paths = {plane: folder / f"{name}_z{plane:04}.tif" for plane in picked}
        folder.mkdir(parents=True, exist_ok=True)

        def write(found: tuple[int, np.ndarray, np.ndarray | None]) -> None:
            plane, pixels, labels = found
            write_plane(paths[plane], pixels, image.info.voxel_size_um, volume, plane, intensity)
            counts[plane] = 0
            if labels is not None and labels.any():  # Fiji cannot open an empty zip
                counts[plane] = write_outlines(paths[plane].with_suffix(".zip"), [(None, labels)])

        engine.map(
            _ReadPlane(chosen, blebs), picked, write, gpu=bool(blebs) and how.device != "cpu"
        )
    return {
        "folder": str(folder),
        "planes": picked,
        "files": [str(path) for path in paths.values()],
        "outlines": None if finder is None else [counts[plane] for plane in picked],
    }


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
