"""Measures how far a function of images looks, from the outside.

Half of a probe is set to NaN. Every output that depends on that half changes, however small the
weights on the way, so this finds the whole receptive field, where gradients would find a part.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from volproc.grid import Shape

Attempt = Callable[[np.ndarray], np.ndarray | None]
"""Maps (channels, ...) to (outputs, ...), or gives None for a size that it does not take."""

_EXTENSIONS_PX = (128, 192, 768, 1536)


@dataclass(frozen=True)
class Reach:
    """What a function needs of its tiles, on each axis."""

    probe: Shape
    """A small input size that it takes."""
    crop: Shape
    stride: Shape
    """Shifting its input by this much shifts its output alike."""
    halo: Shape | None
    """None if an output depends on the whole input."""
    fixed: bool = False
    """It takes no other size than `probe`."""


def noise(channels: int, shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((channels, *shape), np.float32)


def probe_shapes(dimensions: int) -> Iterator[Shape]:
    """Sizes to try, the likeliest first. Networks that do not pad take only a few odd ones."""
    first, largest = (64, 256) if dimensions == 2 else (32, 128)
    for side in dict.fromkeys((first, 64, 96, 128, *range(8, largest + 1, 4))):
        yield (side,) * dimensions


def measure_reach(attempt: Attempt, channels: int, probe: Shape, crop: Shape) -> Reach:
    """Measure a function that takes `probe`, and gives `crop` less on each side."""
    strides, halos = [], []
    for axis in range(len(probe)):
        taken = False
        for extension in _EXTENSIONS_PX:
            given = _longer(channels, probe, axis, extension)
            clean = attempt(given)
            if clean is None or not _fits(given, clean, crop):
                continue
            taken = True
            changed = partial(_changed, attempt, given, clean, axis + 1, crop[axis])
            if found := _measure_axis(changed, probe[axis] + extension, crop[axis]):
                strides.append(found[0])
                halos.append(found[1])
                break
        else:
            steps = _size_steps(attempt, channels, probe, crop) if taken else (1,) * len(probe)
            return Reach(probe, crop, steps, None, fixed=not taken)
    return Reach(probe, crop, tuple(strides), tuple(halos))


def least_cropped(attempt: Attempt, channels: int, reach: Reach) -> Reach:
    """Prefer a size at which unpadded pooling drops no row: a dropped one shifts the output."""
    best = reach.probe, reach.crop
    for extra in range(1, max(reach.stride) if any(reach.crop) else 0):
        probe = tuple(n + extra % step for n, step in zip(reach.probe, reach.stride, strict=True))
        answer = attempt(noise(channels, probe))
        crop = None if answer is None else crop_of(probe, answer.shape[1:])
        if crop is not None and sum(crop) < sum(best[1]):
            best = probe, crop
    return reach if best[0] == reach.probe else measure_reach(attempt, channels, *best)


def crop_of(given: Shape, answer: Shape) -> Shape | None:
    """What an answer lacks on each side, or None if it is not the middle of what was given."""
    lost = [a - b for a, b in zip(given, answer, strict=False)]
    centred = len(given) == len(answer) and all(n >= 0 and n % 2 == 0 for n in lost)
    return tuple(n // 2 for n in lost) if centred else None


def _longer(channels: int, probe: Shape, axis: int, extension: int) -> np.ndarray:
    return noise(channels, tuple(n + extension * (i == axis) for i, n in enumerate(probe)))


def _fits(given: np.ndarray, answer: np.ndarray | None, crop: Shape) -> bool:
    return answer is not None and crop_of(given.shape[1:], answer.shape[1:]) == crop


def _size_steps(attempt: Attempt, channels: int, probe: Shape, crop: Shape) -> Shape:
    """How far apart the sizes that a function takes are."""
    steps = []
    for axis, side in enumerate(probe):
        longer = {step: _longer(channels, probe, axis, step) for step in (1, 2, 4, 8, 16, 32)}
        taken = (step for step, given in longer.items() if _fits(given, attempt(given), crop))
        steps.append(next(taken, side))
    return tuple(steps)


def _changed(
    attempt: Attempt, given: np.ndarray, clean: np.ndarray, axis: int, crop: int, part: slice
) -> np.ndarray:
    """The positions along `axis`, in the input, whose outputs depend on a part of it."""
    spoilt = given.copy()
    np.moveaxis(spoilt, axis, 0)[part] = np.nan
    answer = attempt(spoilt)
    differs = np.ones(clean.shape, bool) if answer is None else answer != clean
    return (
        np.flatnonzero(np.moveaxis(differs, axis, 0).reshape(clean.shape[axis], -1).any(axis=1))
        + crop
    )


def _measure_axis(
    changed: Callable[[slice], np.ndarray], length: int, crop: int
) -> tuple[int, int] | None:
    """Give the stride and the halo, or None if the probe is too short to tell."""

    def front(edge: int) -> int:
        return int(changed(slice(edge)).max(initial=edge - 1)) + 1

    # As the edge of the NaNs advances, the outputs that they spoil advance a stride at a time.
    middle, end = length // 2, length - crop
    first = later = front(middle)
    shift = 1
    while later == first < end and middle + shift < length:
        later, shift = front(middle + shift), 2 * shift
    if not first < later < end:
        return None
    stride = later - first
    edge = middle // stride * stride
    back = int(changed(slice(edge, None)).min(initial=edge))
    return None if back <= crop else (stride, max(front(edge) - edge, edge - back, crop))
