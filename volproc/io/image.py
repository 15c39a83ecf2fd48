"""The one interface behind which every source format is read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from volproc.errors import VolprocError, unknown
from volproc.grid import Box, Shape

VoxelSize = tuple[float | None, float | None, float | None]
UNKNOWN_VOXEL_SIZE: VoxelSize = (None, None, None)


@dataclass(frozen=True)
class ImageInfo:
    """What is known of an image without reading its pixels."""

    shape: Shape
    """(t, z, y, x), with 1 for an axis that the image lacks."""
    dtype: np.dtype
    """In this machine's byte order."""
    axes: str = "ZYX"
    """The axes that the image has, in the order of "TCZYX". It ends with "YX"."""
    channels: int = 1
    channel_names: tuple[str, ...] = ()
    """One for each channel, or none at all."""
    voxel_size_um: VoxelSize = UNKNOWN_VOXEL_SIZE
    """(z, y, x). What the source does not state is None."""
    time_step_s: float | None = None
    rgb: bool = False
    """The channels are the red, green and blue of a colour image."""

    @property
    def imagej_channels(self) -> int:
        """The channels that ImageJ interleaves with the planes. It shows RGB as one."""
        return 1 if self.rgb else self.channels

    def on_axes(self, tzyx: tuple, channel: object) -> tuple:
        """Arrange a (t, z, y, x) tuple and a channel's entry on the axes that the image has."""
        entries = dict(zip("TZYX", tzyx, strict=True), C=channel)
        return tuple(entries[axis] for axis in self.axes)

    def channel_index(self, channel: int | str | None) -> int:
        """Find a channel by name, or by number from 0. None will do if there is only one."""
        names = list(self.channel_names)
        choices = [f"{i} ({names[i]})" if names else str(i) for i in range(self.channels)]
        if channel is None:
            if self.channels == 1:
                return 0
            raise VolprocError(
                f"The image has {self.channels} channels: {', '.join(choices)}. "
                "Choose one with --channel, by name or number."
            )
        text = str(channel)
        if text.isdecimal() and int(text) < self.channels:
            return int(text)
        matches = [i for i, name in enumerate(names) if name.casefold() == text.casefold()]
        if len(matches) > 1:
            raise VolprocError(f"Channels {matches} are all named {text!r}. Choose one by number.")
        if not matches:
            raise unknown("channel", text, choices)
        return matches[0]


class Image(ABC):
    """A lazy image. It is cheap to pickle, and several threads may read it at once."""

    name: str
    """The path or URL, for messages."""
    info: ImageInfo
    grain: Shape
    """(t, z, y, x): the smallest piece that can be decoded. Blocks are made of whole grains."""

    @abstractmethod
    def read(self, box: Box, channel: int) -> np.ndarray:
        """Read a (t, z, y, x) region inside the image. The caller must not change the array."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A text that changes when the pixels do."""

    def read_channels(self, box: Box) -> list[np.ndarray]:
        """Read every channel. Formats that interleave them override this, to decode once."""
        return [self.read(box, channel) for channel in range(self.info.channels)]


@dataclass(frozen=True)
class Channel:
    """One channel of an image: what most stages read."""

    image: Image
    index: int = 0

    @property
    def shape(self) -> Shape:
        return self.image.info.shape

    def read(self, box: Box) -> np.ndarray:
        return self.image.read(box, self.index)
