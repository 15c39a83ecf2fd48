"""Random windows cut from annotated stacks, to train a MIMO U-Net on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from volproc.grid import Box

_MAX_CENTRES = 2**16


@dataclass(frozen=True, eq=False)
class Example:
    """Planes (n, y, x) and their targets (k, n, y, x). The first target is above 0 on objects."""

    planes: np.ndarray
    targets: np.ndarray

    @cached_property
    def centres(self) -> np.ndarray:
        """Flat indices of pixels, spread evenly over the objects."""
        step = np.count_nonzero(self.targets[0]) // _MAX_CENTRES + 1
        found = [
            np.flatnonzero(plane)[::step] + i * plane.size
            for i, plane in enumerate(self.targets[0])
        ]
        return np.concatenate(found)


def sample_crops(
    examples: Sequence[Example],
    rng: np.random.Generator,
    batch: int,
    planes: int,
    crop_px: int,
    *,
    object_share: float = 0.6,
    transpose: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Give float32 inputs (batch, planes, crop, crop) and targets (batch, k, planes, crop, crop).

    `object_share` of the crops hold an object, and the rest lie anywhere. Each is flipped at
    random along all three axes. A stack that is too small is mirrored, as in inference.
    """
    sizes = np.array([example.planes.size for example in examples])
    shape = np.array([planes, crop_px, crop_px])
    inputs = np.empty((batch, *shape), np.float32)
    targets = np.empty((batch, len(examples[0].targets), *shape), np.float32)
    for sample, index in enumerate(rng.choice(len(examples), batch, p=sizes / sizes.sum())):
        example = examples[index]
        extent = example.planes.shape
        if rng.random() < object_share and len(example.centres):
            held = np.array(np.unravel_index(rng.choice(example.centres), extent))
        else:
            held = rng.integers(extent)
        start = np.clip(held - rng.integers(shape), 0, np.maximum(extent - shape, 0))
        box = Box.at(start.tolist(), shape.tolist())
        crop = np.stack([box.cut_mirrored(layer) for layer in (example.planes, *example.targets)])
        crop = np.flip(crop, tuple(1 + np.flatnonzero(rng.random(3) < 0.5)))
        if transpose and rng.random() < 0.5:
            crop = crop.swapaxes(2, 3)
        inputs[sample], targets[sample] = crop[0], crop[1:]
    return inputs, targets
