"""Intensity statistics of the tissue in a volume, whatever its gain, offset or empty margin.

Planes are summarised in square cells. A cell is tissue if it is clearly brighter than the darkest
cells, or has more structure than its noise explains. A single threshold such as Otsu's would
drop a nerve's dark core.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

CELL_PX = 32
_BIN_PX = 4
_KEPT_STEP_PX = 4
_DARK = -2.0
CELL = np.dtype([("mean", "f4"), ("structure", "f4"), ("noise", "f4"), ("pixels", "f4", (64,))])


@dataclass(frozen=True)
class Intensity:
    """The centre and spread of the tissue's intensity, in the image's own units."""

    centre: float
    spread: float

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """Give float32 values with the tissue at 0 ± 1, for (..., y, x) planes."""
        result = np.subtract(values, np.float32(self.centre), dtype=np.float32)
        result *= np.float32(1 / self.spread)
        if values.dtype.kind == "f" and not np.isfinite(result).all():
            _fill_missing(result)
        return result


def _fill_missing(planes: np.ndarray) -> None:
    """Give what is not finite the mean of its 5×5 neighbours, or else make it dark.

    Any one value would be a bright spot in some part of the volume.
    """
    known = np.isfinite(planes)
    planes[~known] = 0
    total, count = (_sum_round(array) for array in (planes, known.astype(np.float32)))
    planes[~known] = np.where(count > 0, total / count.clip(1), _DARK)[~known]


def _sum_round(planes: np.ndarray) -> np.ndarray:
    height, width = planes.shape[-2:]
    padded = np.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(2, 2)] * 2)
    strips = np.sum([padded[..., y : y + height, :] for y in range(5)], axis=0)
    return np.sum([strips[..., x : x + width] for x in range(5)], axis=0)


def summarise_cells(planes: np.ndarray) -> np.ndarray:
    """Summarise the whole cells of (..., y, x) planes, as an array of `CELL`."""
    planes = planes.reshape(-1, *planes.shape[-2:])
    short = [max(CELL_PX - n, 0) for n in planes.shape[1:]]
    if any(short):
        planes = np.pad(planes, [(0, 0), (0, short[0]), (0, short[1])], "symmetric")
    rows, columns = (n // CELL_PX for n in planes.shape[1:])
    cells = planes[:, : rows * CELL_PX, : columns * CELL_PX]
    cells = cells.reshape(-1, rows, CELL_PX, columns, CELL_PX).swapaxes(2, 3)
    cells = cells.astype(np.float32, order="C").reshape(-1, CELL_PX, CELL_PX)
    summary = np.empty(len(cells), CELL)
    summary["pixels"] = cells[:, 1::_KEPT_STEP_PX, 1::_KEPT_STEP_PX].reshape(len(cells), -1)
    with np.errstate(invalid="ignore", over="ignore"):
        corner = cells[:, 0, 0].copy()
        cells -= corner[:, None, None]  # float32 sums would lose detail under a large offset
        strips = reduce(np.add, (cells[:, i::_BIN_PX] for i in range(_BIN_PX))) / _BIN_PX**2
        bins = reduce(np.add, (strips[:, :, i::_BIN_PX] for i in range(_BIN_PX)))
        bins = bins.reshape(len(cells), -1)
        summary["mean"] = bins.mean(axis=1) + corner
        summary["structure"] = bins.std(axis=1)
        steps = cells[:, 0::_BIN_PX] - cells[:, 1::_BIN_PX]
        checker = (steps[:, :, 0::2] - steps[:, :, 1::2]).reshape(len(cells), -1)
        summary["noise"] = checker.std(axis=1) / (2 * _BIN_PX)
    return summary[np.isfinite(summary["mean"])]


def is_tissue(cells: np.ndarray) -> np.ndarray:
    """Which cells hold tissue. Where none stands out, nearly all that are not constant do."""
    found = cells["structure"] > 0  # padding is constant
    if not found.any():
        return found
    mean, structure, noise = (cells[name][found] for name in ("mean", "structure", "noise"))
    floor, top = np.percentile(mean, [2, 99.9])
    bright = mean >= floor + 0.1 * (top - floor)
    for _ in range(3):  # the top of the tissue, not of the volume, so that margins do not count
        bright = mean >= floor + 0.1 * (np.percentile(mean[bright], 90) - floor)
    textured = (structure > 2 * noise) & (structure > 0.1 * np.median(structure[bright]))
    found[found] = bright | textured
    return found


def tissue_intensity(cells: np.ndarray) -> Intensity:
    """Measure the tissue among the cells that `summarise_cells` gave."""
    tissue = cells[is_tissue(cells)]
    pixels = (tissue if len(tissue) else cells)["pixels"].astype(np.float64).ravel()
    if not len(pixels):
        return Intensity(0.0, 1.0)
    # Clipped moments, unlike quantiles, move smoothly when intensities are rounded to 8 bits.
    clipped = np.clip(pixels, *np.percentile(pixels, [5, 95]))
    return Intensity(float(clipped.mean()), float(clipped.std() or pixels.std() or 1.0))


def intensity_of(planes: np.ndarray) -> Intensity:
    """Measure the tissue of (..., y, x) planes that fit in memory."""
    return tissue_intensity(summarise_cells(planes))
