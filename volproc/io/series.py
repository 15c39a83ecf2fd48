"""An array as a file stores it, and its view as an `Image`.

A format describes each array in a file as a `Series`, with the file's own axes. Choosing among
series, re-labelling axes and checking sizes is done here, once for all formats.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box, Shape
from volproc.io.fingerprint import digest, digest_files
from volproc.io.image import UNKNOWN_VOXEL_SIZE, Image, ImageInfo, VoxelSize

Region = tuple[slice, ...]
Reader = Callable[[Region, np.ndarray], None]

MAX_IMAGE_BYTES = 2**48
MAX_PIECE_BYTES = 2**32
MAX_PLANES = 10_000_000
MAX_SERIES = 100_000
MAX_CHANNELS = 1024

_COLOURS = ("red", "green", "blue", "alpha")
_SERIES_AXES = {"M": "tile", "R": "position", "A": "angle", "V": "view"}


@dataclass(frozen=True, kw_only=True)
class Series:
    """One array of a source. It pickles, so it holds no open file."""

    name: str
    """The path, for messages."""
    axes: str
    """T, C, Z, Y, X; S for a pixel's samples; Q if unknown; M, R, A, V between series."""
    shape: Shape
    dtype: np.dtype
    grain: Shape
    read_into: Reader
    """Fills an array with a region. The array's type may differ from the stored one."""
    files: tuple[Path, ...] = ()
    title: str = ""
    voxel_size_um: VoxelSize = UNKNOWN_VOXEL_SIZE
    time_step_s: float | None = None
    channel_names: tuple[str, ...] = ()
    rgb: bool = False
    palette: np.ndarray | None = None
    """The (entries, 3) 8-bit colours in which the file shows its values."""
    miniswhite: bool = False
    """The file shows 0 as white."""

    def __post_init__(self) -> None:
        check_claim(self.name, self.shape, self.grain, self.dtype)

    def size(self, axes: str) -> int:
        """The product of the lengths of `axes`."""
        return math.prod(n for axis, n in zip(self.axes, self.shape, strict=True) if axis in axes)

    def take(self, position: int, index: int) -> Series:
        """The array without its axis at `position`, which is held at `index`."""
        return replace(
            self,
            axes=self.axes[:position] + self.axes[position + 1 :],
            shape=self.shape[:position] + self.shape[position + 1 :],
            grain=self.grain[:position] + self.grain[position + 1 :],
            read_into=partial(_read_at, self.read_into, position, index),
        )

    def squeeze(self, keep: str = "YX") -> Series:
        """The array without its axes of length 1."""
        series = self
        for position in reversed(range(len(self.axes))):
            if self.shape[position] == 1 and self.axes[position] not in keep:
                series = series.take(position, 0)
        return series

    def split(self) -> list[Series]:
        """One series for each stage position, mosaic tile, angle or view."""
        if self.size("".join(_SERIES_AXES)) > MAX_SERIES:
            raise damaged(self.name, f"it claims to hold over {MAX_SERIES:,} series")
        for position, axis in enumerate(self.axes):
            if axis in _SERIES_AXES:
                word = f"{self.title} {_SERIES_AXES[axis]}".strip()
                return [
                    part
                    for i in range(self.shape[position])
                    for part in replace(self.take(position, i), title=f"{word} {i}").split()
                ]
        return [self]


@dataclass(frozen=True)
class Entry:
    """A file or a set of files that was found in a folder. It is opened only when asked."""

    path: Path
    """The file, or the folder of numbered files."""
    title: str
    open: Callable[[], list[Series]]
    files: tuple[Path, ...] = ()
    is_tile: bool = False

    def __str__(self) -> str:
        return str(self.path)


def check_claim(name: object, shape: Shape, piece: Shape, dtype: np.dtype) -> None:
    """Refuse a header whose array, or its smallest decodable piece, could not be real."""
    item_bytes = dtype.itemsize
    claim = f"{' × '.join(map(str, shape))} values of {8 * item_bytes} bits"
    if dtype.kind not in "biuf":
        raise VolprocError(f"Cannot read {name}: it holds {dtype} values, not intensities.")
    if min(shape, default=0) < 1:
        raise VolprocError(f"Cannot read {name}: it is empty, with shape {shape}.")
    if math.prod(shape) * item_bytes > MAX_IMAGE_BYTES:
        raise damaged(name, f"it claims to hold {claim}")
    if math.prod(piece) * item_bytes > MAX_PIECE_BYTES:
        raise VolprocError(
            f"Cannot read {name}: it claims to hold {claim}, in compressed pieces of over "
            f"{MAX_PIECE_BYTES >> 30} GiB. If it is not damaged, save it in smaller pieces."
        )


def _read_at(read_into: Reader, position: int, index: int, region: Region, out: np.ndarray) -> None:
    region = (*region[:position], slice(index, index + 1), *region[position:])
    read_into(region, np.expand_dims(out, position))


def cells(region: Region) -> Iterator[tuple[Shape, Shape]]:
    """Each index in a region, with its place in an array that holds the region."""
    for place in np.ndindex(*(s.stop - s.start for s in region)):
        yield tuple(s.start + i for s, i in zip(region, place, strict=True)), place


def damaged(name: object, cause: str) -> VolprocError:
    return VolprocError(
        f"Cannot read {name}: {cause}. Copy it again from the original, then repeat this command."
    )


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Name the file in whatever a reader raises: on a damaged file that can be anything."""
    try:
        yield
    except VolprocError:
        raise
    except PermissionError as error:
        raise VolprocError(f"Cannot read {name}: permission denied. Ask for access.") from error
    except Exception as error:
        raise damaged(name, str(error).rstrip(".") or type(error).__name__) from error


def _label_axes(series: Series, axes: str | None) -> Series:
    """Give every axis one of the letters TCZYX, or S."""
    stored = f"{series.name} has the axes {series.axes} with shape {series.shape}"
    if axes is not None:
        axes = axes.upper()
        if len(axes) != len(series.axes):
            series = series.squeeze()
        if "C" not in axes:
            axes = axes.replace("S", "C")
        known = set("YX") <= set(axes) <= set("TCZYXS")
        if not known or len(set(axes)) != len(axes) or len(axes) != len(series.axes):
            raise VolprocError(
                f"--axes {axes} does not fit: {stored}. "
                "Give one letter of TCZYX for each axis, in that order of axes, with Y and X."
            )
        return relabel(series, axes)
    if series.axes.count("Q") > 1 or "Z" in series.axes:
        series = series.squeeze(keep="TCZYX")
    axes = series.axes.replace("Q", "Z")
    if "C" not in axes:
        axes = axes.replace("S", "C")
    if len(set(axes)) != len(axes) or not set("YX") <= set(axes):
        raise VolprocError(
            f"{stored}, and does not say what they all mean. "
            "Name them with --axes: one letter of TCZYX for each, such as ZCYX."
        )
    return replace(series, axes=axes)


def relabel(series: Series, axes: str) -> Series:
    """Rename the axes. A calibration or a name stays only with an axis that keeps its meaning."""
    was = dict(zip(axes, series.axes, strict=True))
    sizes = dict(zip("ZYX", series.voxel_size_um, strict=True), Q=series.voxel_size_um[0])
    z, y, x = (sizes.get(was.get(axis, "")) for axis in "ZYX")
    same_channels = was.get("C", "C") in "CS" and all(
        new in "CS" for new, old in was.items() if old in "CS"
    )
    return replace(
        series,
        axes=axes,
        voxel_size_um=(z, y, x),
        time_step_s=series.time_step_s if was.get("T") == "T" else None,
        channel_names=series.channel_names if same_channels else (),
        rgb=series.rgb and same_channels,
    )


def _working_dtype(dtype: np.dtype) -> np.dtype:
    """The nearest type that every stage and viewer handles."""
    native = dtype.newbyteorder("=")
    return np.dtype({"bool": "uint8", "float16": "float32"}.get(native.name, native.name))


class SeriesImage(Image):
    """A series on the axes (t, z, y, x). Its channels are those of C, times the samples of S."""

    def __init__(self, series: Series, axes: str | None = None) -> None:
        self.stored_axes = series.axes
        self.series = series = _label_axes(series, axes)
        self.name = series.name
        grain = dict(zip(series.axes, series.grain, strict=True))
        if series.files and grain["X"] == 1:  # part of a row costs a disk as much as all of it
            grain["X"] = series.size("X")
        self.grain = tuple(grain.get(axis, 1) for axis in "TZYX")
        channels = series.size("CS")
        if channels > MAX_CHANNELS:
            raise VolprocError(
                f"{self.name} has {channels:,} channels, and the limit is {MAX_CHANNELS:,}. "
                f"If they are planes or times, re-label its axes ({series.axes}) with --axes."
            )
        rgb = series.rgb and "S" not in series.axes and channels in (3, 4)
        names = _COLOURS[:channels] if rgb else series.channel_names
        z, y, x = series.voxel_size_um
        self.info = ImageInfo(
            shape=tuple(series.size(axis) for axis in "TZYX"),
            dtype=_working_dtype(series.dtype),
            axes="".join(axis for axis in "TCZYX" if axis in series.axes),
            channels=channels,
            channel_names=_complete(names, channels),
            voxel_size_um=(z if "Z" in series.axes else None, y, x),
            time_step_s=series.time_step_s if "T" in series.axes else None,
            rgb=rgb,
        )

    def _read(self, box: Box, channels: slice, samples: slice) -> np.ndarray:
        """Read as (channel, t, z, y, x)."""
        axes = self.series.axes
        spans = dict(zip("TZYX", box.slices, strict=True), C=channels, S=samples)
        region = tuple(spans[axis] for axis in axes)
        out = np.empty([s.stop - s.start for s in region], self.info.dtype)
        if out.size:
            with reading(self.name):
                self.series.read_into(region, out)
        ordered = out.transpose([axes.index(axis) for axis in "CSTZYX" if axis in axes])
        count = (channels.stop - channels.start) * (samples.stop - samples.start)
        return np.ascontiguousarray(ordered).reshape(count, *box.shape)

    def read(self, box: Box, channel: int) -> np.ndarray:
        c, s = divmod(channel, self.series.size("S"))
        return self._read(box, slice(c, c + 1), slice(s, s + 1))[0]

    def read_channels(self, box: Box) -> list[np.ndarray]:
        size = self.series.size
        return list(self._read(box, slice(0, size("C")), slice(0, size("S"))))

    def fingerprint(self) -> str:
        series = self.series
        return digest(digest_files(series.files), series.title, series.axes, series.shape)


def _complete(names: tuple[str, ...], channels: int) -> tuple[str, ...]:
    if len(names) != channels or not any(names):
        return ()
    return tuple(name or f"channel {i}" for i, name in enumerate(names))
