"""Maximum projections of a nerve along its centre line, as if it lay straight."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np
import tifffile
from scipy import ndimage

from volproc.engine.job import Job
from volproc.engine.stage import Outcome
from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.location import Location
from volproc.io.omezarr import ZarrImage
from volproc.io.store import Store
from volproc.kernels.centre_line import Line
from volproc.ops.nerve import Nerve

_STAGE = "straighten"
_MAX_SAMPLES = 2**24
_MAX_LENGTH_PX = 4000
_COLUMNS_A_TASK = 64


def straightened_file(store: Store, name: str) -> Location:
    return store.work(name) / _STAGE / "data" / "straightened.tif"


def read_straightened(store: Store, name: str) -> np.ndarray:
    """(channels, across, along), with the head on the left."""
    file = straightened_file(store, name)
    try:
        planes = tifffile.imread(io.BytesIO(file.read() or b""))
    except ValueError as error:
        raise VolprocError(f"{file} is missing or damaged. Run nerve-profile again.") from error
    return planes.reshape(-1, *planes.shape[-2:])


@dataclass(frozen=True)
class _ProjectColumns:
    level: ZarrImage
    line: Line
    across_um: np.ndarray
    up_um: np.ndarray
    backgrounds: np.ndarray

    def __call__(self, columns: slice) -> np.ndarray:
        info = self.level.info
        points = self.line.sections(self.across_um, self.up_um, columns).astype(np.float32)
        voxels = np.moveaxis(points / np.array(info.voxel_size_um, np.float32) - 0.5, -1, 0)
        low, high = voxels.min(axis=(1, 2, 3)), voxels.max(axis=(1, 2, 3))
        box = Box((0, *map(int, low - 1)), (1, *map(int, high + 2))).clip(info.shape)
        voxels -= np.array(box.start[1:], np.float32)[:, None, None, None]
        planes = np.zeros((info.channels, *points.shape[:2]), np.float32)
        for channel, background in enumerate(self.backgrounds if box.size else ()):
            pixels = np.subtract(self.level.read(box, channel)[0], background, dtype=np.float32)
            planes[channel] = np.fmax.reduce(ndimage.map_coordinates(pixels, voxels, order=1), 2)
        return planes.swapaxes(1, 2)


def straighten(
    job: Job, image: ZarrImage, nerve: Nerve, backgrounds: np.ndarray, fingerprint: str
) -> float:
    """Write an ImageJ TIFF of every channel less its background, and give its pixel size."""
    voxel_um, length_um = np.array(image.info.voxel_size_um), nerve.line.length_um
    sampled_um = (4 * nerve.reach_um.prod() * length_um / _MAX_SAMPLES) ** (1 / 3)
    columns = int(length_um / max(sampled_um, length_um / _MAX_LENGTH_PX, voxel_um.min())) + 1
    pixel_um = length_um / columns
    fine_enough = [
        i for i in range(len(image.levels)) if image.factors(i)[3] * voxel_um[2] <= pixel_um
    ]
    level = image.level(max(fine_enough, default=0))
    step_um = max(pixel_um, min(size or 0 for size in level.info.voxel_size_um[:2]))
    across_um, up_um = (
        np.arange(-(reach // step), reach // step + 1) * step
        for reach, step in zip(nerve.reach_um, (pixel_um, step_um), strict=True)
    )
    line = Line(Line.through(nerve.line.points, 2 * columns + 1).points[1::2])
    task = _ProjectColumns(level, line, across_um, up_um, backgrounds)

    def write() -> Outcome:
        parts = [slice(a, a + _COLUMNS_A_TASK) for a in range(0, columns, _COLUMNS_A_TASK)]
        planes, file = np.concatenate(job.engine.gather(task, parts), axis=2), io.BytesIO()
        metadata = {"axes": "CYX", "unit": "um", "mode": "grayscale"}
        tifffile.imwrite(
            file, planes, imagej=True, resolution=(1 / pixel_um,) * 2, metadata=metadata
        )
        return Outcome({straightened_file(job.store, job.name).url: file.getvalue()})

    job.run_here(_STAGE, fingerprint, write)
    return pixel_um
