"""Annotated z-stacks, and what training measures from them before its first step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from volproc.errors import VolprocError, refuse_all
from volproc.io.image import VoxelSize
from volproc.io.neuron_truth import MANUAL_FILE, TruthFinder
from volproc.io.sources import open_image
from volproc.io.stacks import Stack, find_stacks, read_stack
from volproc.kernels.grey import Preprocessing, correlation_weights
from volproc.kernels.neurons import Limits, Neuron
from volproc.training.crops import Example

MAX_TRAINING_BYTES = 2**33
_GREY_PLANES = 28
_BINNED_DIAMETER_PX = 16
_GAP = np.ones((5, 5), np.uint8)


@dataclass(frozen=True, eq=False)
class AnnotatedStack:
    name: str
    animal: str
    channels: list[np.ndarray]
    neurons: list[Neuron]
    voxel_size_um: VoxelSize = (None, None, None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels[0].shape


def load_stacks(
    data: Sequence[Path], planes: int, channel: int | str | None = None, first_slice: int = 0
) -> tuple[list[AnnotatedStack], list[str]]:
    """Read every annotated stack, and list the others. All problems are named at once."""
    truths = TruthFinder(first_slice)
    loaded: dict[Path, AnnotatedStack] = {}
    passed_over, problems, held_bytes = [], [], 0
    for given in data:
        root, stacks = find_stacks(given)
        for stack in stacks:
            try:
                annotated = _load(stack, root, truths, planes, channel)
            except VolprocError as error:
                problems.append(str(error))
                continue
            if annotated is None:
                passed_over.append(stack.name)
                continue
            loaded[(root / stack.name).resolve()] = annotated
            held_bytes += sum(values.nbytes for values in annotated.channels)
            if held_bytes > MAX_TRAINING_BYTES:
                raise VolprocError(
                    f"With {stack.name}, the annotated stacks pass {MAX_TRAINING_BYTES >> 30} GiB, "
                    "which is all that training holds in memory. Train on fewer."
                )
    by_channels = {len(stack.channels): stack.name for stack in loaded.values()}
    if len(by_channels) > 1:
        problems.append(f"{by_channels[1]} is grey, and {by_channels[3]} is not. Use one kind.")
    refuse_all(list(dict.fromkeys(problems)), "The training data")
    with_cells = sum(bool(stack.neurons) for stack in loaded.values())
    if with_cells < 2:
        raise VolprocError(
            f"Training needs two or more stacks with annotated neurons, and "
            f"{', '.join(map(str, data))} has {with_cells}. Put NAME_truth.tif or NAME.zip beside "
            f"each stack, or {MANUAL_FILE} in each animal's folder."
        )
    return list(loaded.values()), passed_over


def _load(
    stack: Stack, root: Path, truths: TruthFinder, planes: int, channel: int | str | None
) -> AnnotatedStack | None:
    read_truth = truths.find(stack, root)
    if read_truth is None:
        return None
    image = open_image(stack.member.source)
    channels = read_stack(image, channel)
    if len(channels[0]) < planes:
        raise VolprocError(
            f"{image.name} has {len(channels[0])} planes, and a window holds {planes}. "
            f"Mend it, or add --set planes={len(channels[0])}."
        )
    neurons = read_truth(channels[0].shape)
    return AnnotatedStack(stack.name, stack.animal, channels, neurons, image.info.voxel_size_um)


def split_stacks(
    stacks: Sequence[AnnotatedStack], share: float, rng: np.random.Generator
) -> tuple[list[AnnotatedStack], list[AnnotatedStack]]:
    """Hold back `share` of each animal's stacks. Both sides get a stack with neurons."""
    shuffled = [stacks[index] for index in rng.permutation(len(stacks))]
    shuffled.sort(key=lambda stack: (not stack.neurons, stack.animal))
    held = [math.ceil(share * (i + 1)) > math.ceil(share * i) for i in range(len(stacks))]
    sides = ([s for s, h in zip(shuffled, held, strict=True) if h == side] for side in (0, 1))
    training, validation = sides
    return training, validation


def measure_preprocessing(
    stacks: Sequence[AnnotatedStack], binning: int | None, rng: np.random.Generator
) -> Preprocessing:
    """Find the grey weights from a sample of planes, and the mean and spread of that grey."""
    sample = []
    for index in rng.integers(len(stacks), size=_GREY_PLANES):
        stack = stacks[index]
        plane = rng.integers(stack.shape[0])
        step = max(1, min(stack.shape[1:]) // 128)
        pixels = np.stack([c[plane, ::step, ::step].ravel() for c in stack.channels], axis=1)
        sample.append(pixels / max(pixels.max(), 1e-9))
    if binning is None:
        area_px = np.median([neuron.area_px for stack in stacks for neuron in stack.neurons])
        binning = int(np.clip(round(2 * math.sqrt(area_px / math.pi) / _BINNED_DIAMETER_PX), 1, 16))
    relative = Preprocessing(correlation_weights(np.concatenate(sample)), binning)
    grey = np.concatenate([relative(stack.channels).ravel()[::7] for stack in stacks])
    return replace(relative, mean=float(grey.mean()), deviation=max(float(grey.std()), 1e-6))


def measure_limits(stacks: Sequence[AnnotatedStack]) -> Limits:
    """The smallest neuron, inside the image and at its edge, and the largest.

    Small is the first percentile, so that one slip of the pen does not decide.
    """
    areas: dict[bool, list[int]] = {False: [], True: []}
    for stack in stacks:
        for neuron in stack.neurons:
            areas[neuron.touches_edge(*stack.shape[1:])].append(neuron.area_px)
    whole = int(np.percentile(areas[False] or areas[True], 1))
    at_edge = int(np.percentile(areas[True] or [whole * 2 // 5], 1))
    largest = max(areas[False] + areas[True])
    return Limits(min_area_px=whole, min_edge_area_px=min(at_edge, whole), max_area_px=largest)


def make_example(stack: AnnotatedStack, preprocessing: Preprocessing) -> Example:
    """The network's input, and the share of each binned pixel that a neuron covers.

    Neurons that touch in one plane are parted by a gap, or they would be found as one.
    """
    planes = preprocessing(stack.channels)
    covered = np.zeros(planes.shape, np.float32)
    for z in {neuron.plane for neuron in stack.neurons}:
        labels = np.zeros([n * preprocessing.binning for n in planes.shape[1:]], np.float32)
        for label, neuron in enumerate((n for n in stack.neurons if n.plane == z), 1):
            neuron.paint(labels, label)
        lowest = cv2.erode(np.where(labels > 0, labels, np.float32(np.inf)), _GAP)
        alone = (labels > 0) & (cv2.dilate(labels, _GAP) == lowest)
        covered[z] = cv2.resize(
            alone.astype(np.float32), planes.shape[:0:-1], interpolation=cv2.INTER_AREA
        )
    return Example(planes, covered[None])
