"""Single planes of a volume: reading them, and the TIFF files that `sample` writes.

Planes are numbered from 0, as `t * depth + z`. A file named NAME_z0012 is plane 12 of NAME.
"""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import tifffile

from volproc.grid import Box, Shape
from volproc.io.fingerprint import checksum, to_json
from volproc.io.image import Channel, Image, VoxelSize
from volproc.io.location import Location
from volproc.kernels.intensity import Intensity

SLAB_VOXELS = 2**25
_PLANE_NAME = re.compile(r"(.*)[_-]z(\d+)(?:[_-]\D*)?", re.IGNORECASE)
_ORIGIN_KEY = "volproc origin = "
_SIGNAL_RATIO = 4


@dataclass(frozen=True)
class Origin:
    """Where a sampled plane came from, so that training can treat it as inference will."""

    volume: str
    """The volume's fingerprint."""
    plane: int
    intensity: Intensity
    pixels: str
    """A checksum. The volume's intensity does not apply to a plane that was changed since."""


def count_planes(shape: Shape) -> int:
    return shape[0] * shape[1]


def plane_box(shape: Shape, plane: int) -> Box:
    return Box.at((*divmod(plane, shape[1]), 0, 0), (1, 1, *shape[2:]))


def read_planes(channel: Channel, planes: Iterable[int]) -> Iterator[np.ndarray]:
    """Read planes in ascending order. Those that are stored together are decoded together."""
    shape = channel.shape
    depth = max(1, min(channel.image.grain[1], SLAB_VOXELS // (shape[2] * shape[3])))
    slabs: dict[tuple[int, int], list[int]] = {}
    for plane in planes:
        t, z = divmod(plane, shape[1])
        slabs.setdefault((t, z // depth), []).append(z)
    for (t, _), zs in slabs.items():
        slab = channel.read(Box((t, zs[0], 0, 0), (t + 1, zs[-1] + 1, *shape[2:])))
        yield from (slab[0, z - zs[0]] for z in zs)


def signal_channel(image: Image, channel: int | str | None) -> Channel:
    """Find a channel. A colour image needs none named if it is grey, or only one colour is lit."""
    if channel is None and image.info.rgb:
        middle = plane_box(image.info.shape, count_planes(image.info.shape) // 2)
        colours = image.read_channels(middle)[:3]
        means = [colour.mean() for colour in colours]
        brightest = int(np.argmax(means))
        others = [i for i in range(3) if not np.array_equal(colours[i], colours[brightest])]
        if all(_SIGNAL_RATIO * means[i] < means[brightest] for i in others):
            return Channel(image, brightest)
    return Channel(image, image.info.channel_index(channel))


def split_plane_name(stem: str) -> tuple[str, int | None]:
    """Give the volume and the plane that a file's name states.

    >>> split_plane_name("nerve_z0012"), split_plane_name("nerve")
    (('nerve', 12), ('nerve', None))
    """
    found = _PLANE_NAME.fullmatch(stem)
    return (found[1], int(found[2])) if found else (stem, None)


def write_plane(
    path: Path,
    pixels: np.ndarray,
    voxel_size_um: VoxelSize,
    volume: str,
    plane: int,
    intensity: Intensity,
) -> None:
    """Write a calibrated ImageJ TIFF. Its origin is in the Info property, which Fiji keeps."""
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = pixels.astype(np.float32)  # the only other type that ImageJ has
    origin = Origin(volume, plane, intensity, checksum(pixels.tobytes()))
    metadata: dict[str, object] = {"Info": _ORIGIN_KEY + to_json(origin).decode()}
    z_um, y_um, x_um = voxel_size_um
    resolution = (1 / x_um, 1 / y_um) if x_um and y_um else None
    if resolution:
        metadata |= {"unit": "um", "spacing": z_um} if z_um else {"unit": "um"}
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, imagej=True, resolution=resolution, metadata=metadata)
    Location.of(path).write(file.getvalue())


def read_origin(path: Path) -> Origin | None:
    """Read what `write_plane` recorded. Other files have no origin."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    with tifffile.TiffFile(path) as file:
        info = str((file.imagej_metadata or {}).get("Info", ""))
    try:
        return msgspec.json.decode(info.partition(_ORIGIN_KEY)[2].partition("\n")[0], type=Origin)
    except msgspec.MsgspecError:
        return None
