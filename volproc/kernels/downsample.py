"""Halves the axes of an array by averaging."""

from collections.abc import Sequence

import numpy as np

# A band stays in the cache, and is too small for OpenCV to start threads of its own.
_BAND_PX = 2**16


def halve(values: np.ndarray, factors: Sequence[int]) -> np.ndarray:
    """Average a (t, z, y, x) array over the axes whose factor is 2. An odd last row stands alone.

    >>> halve(np.array([[[[1, 3, 8]]]], np.uint8), (1, 1, 1, 2))
    array([[[[2, 8]]]], dtype=uint8)
    """
    _, z_factor, y_factor, x_factor = factors
    if values.dtype in (np.uint8, np.uint16) and y_factor == x_factor == 2:
        return _halve_camera_values(values, z_factor)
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


def _halve_camera_values(values: np.ndarray, z_factor: int) -> np.ndarray:
    """The same answer, three times as fast: float32 holds these sums exactly."""
    import cv2

    times, depth, height, width = values.shape
    shape = (times, -(-depth // z_factor), -(-height // 2), -(-width // 2))
    result = np.empty(shape, values.dtype)
    rows = max(_BAND_PX // shape[3], 1)
    for t, z, band in np.ndindex(*shape[:2], -(-shape[2] // rows)):
        planes = values[t, z * z_factor : (z + 1) * z_factor, 2 * band * rows :][:, : 2 * rows]
        # The added half makes the final truncation round.
        mean = cv2.addWeighted(planes[0], 0.5, planes[-1], 0.5, 0.5, dtype=cv2.CV_32F)
        if len(mean) % 2 or width % 2:
            mean = cv2.copyMakeBorder(mean, 0, len(mean) % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        out = result[t, z, band * rows : (band + 1) * rows]
        out[...] = cv2.resize(mean, out.shape[::-1], interpolation=cv2.INTER_AREA)
    return result


def _add_pairs(plane: np.ndarray, axis: int) -> np.ndarray:
    if plane.shape[axis] % 2:
        plane = np.concatenate([plane, plane.take([-1], axis)], axis)
    return plane[0::2] + plane[1::2] if axis == 0 else plane[:, 0::2] + plane[:, 1::2]
