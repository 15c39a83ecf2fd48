"""From annotated time-lapse sequences to the arrays that the network trains on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import psutil

from volproc.errors import VolprocError
from volproc.io.annotation_files import is_outlines, pair_files
from volproc.io.annotations import check_same_size
from volproc.io.ctc import (
    LabelFrames,
    LabelStack,
    frames_and_depth,
    numbered_files,
    truth_beside,
)
from volproc.io.image import Channel, Image
from volproc.io.masks import read_marks
from volproc.io.planes import read_planes, signal_channel
from volproc.io.sources import open_image
from volproc.kernels.cells import cell_cores, cell_edges
from volproc.kernels.frames import Preprocessing, bin_frame
from volproc.kernels.outlines import renumber
from volproc.training.crops import Example

FULL = 255
"""Targets are bytes, and this is 1."""
_BYTES_PER_PX = 8  # a float32 value, and four targets
_UNSURE_RADII = 1.5


@dataclass(frozen=True)
class AnnotatedSequence:
    channel: Channel
    outlines: LabelFrames
    markers: LabelFrames | None = None
    """They show where the outlines miss a cell."""
    first_number: int = 0
    """That of the first frame, in the names of the files."""

    @property
    def count(self) -> int:
        return frames_and_depth(self.channel.shape)[0]

    def labels(self, frames: Sequence[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """The frames that have outlines, counted from 0, with their cells numbered from 1."""
        for frame, labels in self.read(self.outlines, frames):
            if labels.any():
                yield frame, renumber(labels)

    def read(
        self, source: LabelFrames, frames: Sequence[int] | None
    ) -> Iterator[tuple[int, np.ndarray]]:
        keys = [
            key for key in source.keys if frames is None or key[0] - self.first_number in frames
        ]
        size = self.channel.shape[2:]
        for (number, _), labels in zip(keys, source.read(keys), strict=True):
            if labels.shape != (1, *size) or not 0 <= number - self.first_number < self.count:
                raise VolprocError(
                    f"Frame {number} of {source.name}, of {labels.shape[2]}×{labels.shape[1]} px, "
                    f"does not fit {self.channel.image.name}, which has {self.count} frames of "
                    f"{size[1]}×{size[0]} px. Check that they belong together."
                )
            yield number - self.first_number, labels[0]


def find_sequences(data: Sequence[Path], channel: int | str | None) -> list[AnnotatedSequence]:
    """Open Challenge sequences, stacks with a _truth stack, and folders of either."""
    sequences, others = [], []
    for path in dict.fromkeys(path.absolute() for path in data):
        nearby = [path, *sorted(path.iterdir())] if path.is_dir() else []
        folders = [folder for folder in nearby if numbered_files(folder, "t")]
        sequences += [_challenge_sequence(folder, channel) for folder in folders]
        others += [] if folders else [path]
    pairings, problems, _ = pair_files(others)
    hint = (
        "Give a Cell Tracking Challenge sequence such as 01, with 01_ST or 01_GT beside it, or a "
        "stack NAME.tif with its labels in NAME_truth.tif."
    )
    unusable = [pairing.image for pairing in pairings if len(pairing.annotations) != 1]
    unusable += [path for pairing in pairings for path in pairing.annotations if is_outlines(path)]
    if problems or unusable or not (sequences or pairings):
        what = ", ".join(map(str, unusable or others))
        cause = f" {problems[0].partition('. ')[0]}." if problems else ""
        raise VolprocError(f"Cannot train on {what}.{cause} {hint}")
    for pairing in pairings:
        image, truth = _open_frames(pairing.image), _open_frames(pairing.annotations[0])
        check_same_size(truth, image)
        outlines = LabelStack(read_marks(truth))
        sequences.append(AnnotatedSequence(signal_channel(image, channel), outlines))
    return sequences


def _open_frames(path: Path) -> Image:
    image = open_image(path)
    if frames_and_depth(image.info.shape)[1] > 1:
        raise VolprocError(
            f"{path} has both times and planes, and training takes one plane a frame. "
            "Save each plane's sequence as a stack of its own."
        )
    return image


def _challenge_sequence(folder: Path, channel: int | str | None) -> AnnotatedSequence:
    gold, silver = truth_beside(folder, "GT"), truth_beside(folder, "ST")
    outlines = silver.outlines or gold.outlines
    if outlines is None:
        raise VolprocError(
            f"{folder} has no outlines. Put them beside it, as {folder.name}_ST/SEG/man_seg000.tif "
            f"or {folder.name}_GT/SEG/man_seg000.tif and on."
        )
    first_number, _ = next(iter(numbered_files(folder, "t")))
    frames = signal_channel(_open_frames(folder), channel)
    return AnnotatedSequence(frames, outlines, gold.markers, first_number)


def cell_areas(sequence: AnnotatedSequence) -> tuple[list[int], np.ndarray]:
    """The frames that have outlines, and the areas of the cells that the edge does not cut."""
    frames, whole, cut = [], [], []
    for frame, labels in sequence.labels():
        areas_px = np.bincount(labels[labels > 0])
        at_edge = np.unique(np.concatenate([[0], labels[0], labels[-1], *labels[:, [0, -1]].T]))
        frames.append(frame)
        whole.append(np.delete(areas_px, at_edge))
        cut.append(areas_px[at_edge[1:]])
    if not frames:
        raise VolprocError(f"{sequence.outlines.name} holds no cell at all. Outline some.")
    return frames, np.concatenate(whole if any(map(len, whole)) else cut)


def check_memory(sequences: Sequence[AnnotatedSequence], bin_px: int) -> None:
    needed = sum(math.prod(s.channel.shape) for s in sequences) * _BYTES_PER_PX / bin_px**2
    if needed > (free := psutil.virtual_memory().available):
        raise VolprocError(
            f"Training on these sequences needs {needed / 2**30:.1f} GiB of memory, and "
            f"{free / 2**30:.1f} GiB are free. Train on fewer frames, or on crops of them."
        )


def prepare(sequence: AnnotatedSequence, preprocessing: Preprocessing, radius_px: float) -> Example:
    """Normalise the frames, and draw the targets: cell, core, near an edge, and known.

    Unknown are the frames without outlines, and the surroundings of a marker that has none.
    """
    bin_px = preprocessing.bin_px
    shape = (sequence.count, *(math.ceil(n / bin_px) for n in sequence.channel.shape[2:]))
    planes, targets = np.empty(shape, np.float32), np.zeros((4, *shape), np.uint8)
    for frame, pixels in enumerate(read_planes(sequence.channel, range(sequence.count))):
        planes[frame] = preprocessing.apply_whole(pixels)
    reach = np.ones((2 * bin_px + 1,) * 2, np.uint8)
    for frame, labels in sequence.labels():
        unsure = np.zeros(labels.shape, np.uint8)
        for _, markers in sequence.read(sequence.markers, [frame]) if sequence.markers else ():
            missed = np.setdiff1d(markers[markers > 0], markers[labels > 0])
            for marker in missed:
                y, x = (round(axis.mean()) for axis in np.nonzero(markers == marker))
                cv2.circle(unsure, (x, y), math.ceil(_UNSURE_RADII * radius_px), 1, cv2.FILLED)
        near_edge = cv2.dilate(cell_edges(labels).view(np.uint8), reach)
        maps = (labels > 0, cell_cores(labels), near_edge, (labels > 0) | (unsure == 0))
        targets[:, frame] = [np.rint(bin_frame(values, bin_px) * FULL) for values in maps]
    return Example(planes, targets)
