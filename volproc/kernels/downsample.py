"""Halves the axes of an array by averaging."""

from collections.abc import Sequence

import numpy as np


def halve(values: np.ndarray, factors: Sequence[int]) -> np.ndarray:
    """Average a (t, z, y, x) array over the axes whose factor is 2. An odd last row stands alone.

    >>> halve(np.array([[[[1, 3, 8]]]], np.uint8), (1, 1, 1, 2))
    array([[[[2, 8]]]], dtype=uint8)
    """
    _, z_factor, y_factor, x_factor = factors
    shape = [-(-size // factor) for size, factor in zip(values.shape, factors, strict=True)]
    result = np.empty(shape, values.dtype)
    small_integers = values.dtype.kind in "biu" and values.dtype.itemsize <= 2
    wide = np.int32 if small_integers else np.float64
    for t, z in np.ndindex(*shape[:2]):  # a plane at a time, which stays in the cache
        planes = values[t, z * z_factor : (z + 1) * z_factor]
        total = np.add(planes[0], planes[-1], dtype=wide)
        for axis, factor in enumerate((y_factor, x_factor)):
            if factor == 2:
                total = _add_pairs(total, axis)
        count = 2 * y_factor * x_factor
        if small_integers:
            total += count // 2
            total >>= count.bit_length() - 1
        else:
            total /= count
        result[t, z] = total if small_integers or values.dtype.kind == "f" else total.round()
    return result


def _add_pairs(plane: np.ndarray, axis: int) -> np.ndarray:
    if plane.shape[axis] % 2:
        plane = np.concatenate([plane, plane.take([-1], axis)], axis)
    return plane[0::2] + plane[1::2] if axis == 0 else plane[:, 0::2] + plane[:, 1::2]
