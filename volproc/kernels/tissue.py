"""Tells a nerve from its surroundings in a coarse volume, even if its core is as dark as they are.

A low threshold, with holes filled, takes in all the tissue and some of the blur round it. The
surface then moves in to where the brightness is half that of the rim nearby.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from volproc.errors import VolprocError
from volproc.kernels.morphology import erode, fill_planes, grow

_SMOOTHINGS = (0.0, 0.8, 1.5, 2.5)
_CLEAR_CONTRAST, _LEAST_CONTRAST, _EDGE_CONTRAST = 50, 5, 3
"""Of the rim over the background, in units of the background's noise."""
_LOW_SHARE = 0.08
_BAND_CELLS = (3, 10)
_MAX_FADING_SHARE = 0.3
_MIN_PIECE_SHARE = 0.3
_MIN_CELLS = 200
_MAX_LAYERS = 32
_RIM_CELLS = 7
_GAIN_PER_CELL = 0.15
_NO_SURFACE = "its brightness changes only gradually, with no surface"


class NoNerveError(VolprocError):
    """Its message is the reason alone."""


@dataclass(frozen=True)
class Tissue:
    mask: np.ndarray
    surroundings: np.ndarray
    """Where the background can be measured."""
    left_out_share: float
    """Of all the tissue, the part in pieces that are not joined to the nerve."""


def find_tissue(
    values: np.ndarray,
    allowed: np.ndarray,
    threshold: float | None = None,
    seeds: np.ndarray | None = None,
) -> Tissue:
    """Find the largest piece of tissue within `allowed`, or the pieces at the (n, 3) `seeds`."""
    finite = np.isfinite(values)
    if not (finite & allowed).any():
        raise NoNerveError("it has no voxels to look at")
    values = np.where(finite, values, values[finite].min()).astype(np.float32)
    everywhere = np.ones_like(allowed)
    if threshold is not None:
        found = _fill_sections(ndimage.gaussian_filter(values, 0.8) > threshold) & allowed
        return _choose_piece(found, everywhere, seeds)
    # Stitched volumes are padded with a constant that is darker than their background.
    padding = ~grow(values != values.min(), 1)
    if padding.mean() > 0.01 and (tissue := _within_padding(values, allowed, padding, seeds)):
        return tissue
    return _choose_piece(_segment(values, allowed, everywhere), everywhere, seeds)


def _within_padding(
    values: np.ndarray, allowed: np.ndarray, padding: np.ndarray, seeds: np.ndarray | None
) -> Tissue | None:
    """None if the constant is the background itself, and so lies all round the tissue."""
    imaged = ~grow(padding, 2)
    if not imaged.any():
        return None
    values = np.where(imaged, values, np.percentile(values[imaged], 25))
    try:
        tissue = _choose_piece(_segment(values, allowed & imaged, imaged), imaged, seeds)
    except NoNerveError:
        return None
    beside = imaged[grow(tissue.mask, _BAND_CELLS[0]) & ~tissue.mask]
    return tissue if beside.mean() > 0.7 and tissue.mask.sum() > 0.02 * imaged.sum() else None


def _segment(raw: np.ndarray, allowed: np.ndarray, imaged: np.ndarray) -> np.ndarray:
    tried = []
    for sigma in _SMOOTHINGS:
        values = ndimage.gaussian_filter(raw, sigma) if sigma else raw
        bright = _bright(values, allowed)
        near = _surroundings(_fill_sections(_open(bright))) & imaged
        lowest, low = np.percentile(values[near if near.any() else allowed], [5, 25])
        # From the dark side alone, since the rest may be a dark core. These hold for normal noise.
        noise = (low - lowest) / 0.97
        background = low + 0.67 * noise
        contrast = np.median(values[bright]) - background
        tried.append((noise, values))
        if contrast > _CLEAR_CONTRAST * noise:
            break
    if contrast <= _LEAST_CONTRAST * noise:
        raise NoNerveError("nothing in it stands out from the background")
    # Smoothing moves the surface of a thin rim out, so that is placed with as little as will do.
    rim = np.median(raw[bright & (values >= np.percentile(values[bright], 80))]) - background
    sharpest = next((v for own, v in tried if rim > _EDGE_CONTRAST * own), values) - background
    low = min(max(_LOW_SHARE * contrast, 5 * noise), contrast / 2)
    # The blur round a bright part must not reach further out than that round a dim one.
    nearby = ndimage.maximum_filter(values, 2 * math.ceil(2 * sigma) + 3) - background
    above = values - background > np.maximum(low, _LOW_SHARE * nearby)
    for axis, end in itertools.product(range(3), (0, -1)):
        # Smoothing may carry the tissue out to a face of the volume that it does not touch.
        face = ndimage.uniform_filter(sharpest.take(end, axis), _RIM_CELLS)
        np.moveaxis(above, axis, 0)[end] &= face > low
    loose = _open(_fill_sections(above & imaged)) & allowed
    if loose.sum() < _MIN_CELLS or loose.all():
        raise NoNerveError("it has no solid piece of tissue with a surface")
    (crop,) = ndimage.find_objects(grow(loose, 4).view(np.uint8))
    loose[crop] = _tighten(loose[crop], sharpest[crop], allowed[crop], low)
    _check_surface(loose, raw, allowed & imaged)
    return loose


def _check_surface(mask: np.ndarray, values: np.ndarray, allowed: np.ndarray) -> None:
    """Refuse haze and uneven light, which go on fading far outside, and a plain padded field."""
    if not mask.any():
        raise NoNerveError(_NO_SURFACE)
    near, clear, further, far = (grow(mask, cells) for cells in (6, 10, 14, 18))
    shells = [mask & grow(~mask, 6), near & ~mask, clear & ~near, far & ~further]
    samples = [values[shell & allowed] for shell in shells]
    if min(map(len, samples)) > _MIN_CELLS:
        inner, outer, beyond, distant = map(np.median, samples)
        if beyond - distant > _MAX_FADING_SHARE * (inner - outer):
            raise NoNerveError(_NO_SURFACE)
    bounded = mask[ndimage.find_objects(mask.view(np.uint8))[0]]
    if (
        bounded.mean() > 0.97
        and np.equal(bounded.shape, mask.shape).sum() >= 2
        and (values[~near] == values.min()).all()
    ):
        raise NoNerveError("it is one even field with padding round it")


def _bright(values: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Otsu's split of the logarithm, which a few very bright objects do not draw to themselves."""
    chosen = values[allowed]
    if not len(chosen) or chosen.min() == chosen.max():
        raise NoNerveError("it has one brightness throughout")
    floor, quarter, top = np.percentile(chosen[:: len(chosen) // 2**20 | 1], [1, 25, 99.9])
    shift = 2 * (quarter - floor) + 0.02 * (top - floor) or chosen.max() - floor or 1
    logs = np.log(np.maximum(chosen - floor, 0) + shift)
    bright = np.zeros_like(allowed)
    bright[allowed] = logs >= threshold_otsu(logs)
    return bright


def _tighten(loose: np.ndarray, values: np.ndarray, allowed: np.ndarray, low: float) -> np.ndarray:
    """`values` and `low` are above the background. The edge of `allowed` is no surface."""
    outside = ~loose & allowed
    if not outside.any():
        return loose
    depth = np.rint(ndimage.distance_transform_edt(~outside)).astype(np.int32) * loose
    depths = np.unique(depth[loose])[:_MAX_LAYERS]
    inner_depth, inner_values = depth[loose], values[loose]
    levels = np.array([np.median(inner_values[inner_depth == layer]) for layer in depths])
    topped = (levels > low) & (np.append(levels[1:], 0) < 1.05 * levels)
    peak = int(topped.argmax())
    if not topped.any():
        raise NoNerveError(_NO_SURFACE)
    share, floor = _surface_level(levels, peak) / levels[peak] / 2, _LOW_SHARE * levels[peak]
    rim, shell = depth == depths[peak], loose & (depth < depths[peak])
    nearest = tuple(ndimage.distance_transform_edt(~rim, None, False, True)[:, shell])
    weights = ndimage.uniform_filter(rim.astype(np.float32), _RIM_CELLS)[nearest]
    sums = ndimage.uniform_filter(np.minimum(values, 2 * levels[peak]) * rim, _RIM_CELLS)[nearest]
    tight = loose.copy()
    tight[shell] = values[shell] > np.maximum(share * sums / weights, floor)
    return _open(_fill_sections(tight)) & allowed


def _surface_level(levels: np.ndarray, peak: int) -> float:
    """The brightness at the very surface, from that of each layer of depth.

    Where tissue darkens inwards, blur hides its brightest part. So the slope inside the peak is
    followed back out to the edge, but trusted only as far as the blur is wide.
    """
    edge = np.interp(levels[peak] / 2, levels[: peak + 1], np.arange(peak + 1))
    inner = np.arange(peak + 1, min(peak + 2 * math.ceil(peak - edge) + 1, len(levels)))
    followed = levels[inner] + (levels[inner - 1] - levels[inner]) * (inner - edge)
    blur = levels[: peak + 2].argmax() - edge
    return min(
        followed.max(initial=levels[peak]), levels[peak] * (1 + _GAIN_PER_CELL * min(blur, 3))
    )


def _choose_piece(found: np.ndarray, imaged: np.ndarray, seeds: np.ndarray | None) -> Tissue:
    pieces, _ = ndimage.label(found)
    sizes = np.bincount(pieces.ravel(), minlength=2)
    sizes[0] = 0
    chosen = [sizes.argmax()] if seeds is None else np.unique(pieces[tuple(seeds.T)])
    size = sizes[chosen].sum()
    if size < _MIN_CELLS:
        raise NoNerveError("there is no tissue" + " along the given points" * (seeds is not None))
    if seeds is None and size < _MIN_PIECE_SHARE * sizes.sum():
        raise NoNerveError("it holds only scattered pieces")
    surroundings = _surroundings(found) & imaged
    return Tissue(found & np.isin(pieces, chosen), surroundings, float(1 - size / sizes.sum()))


def _open(mask: np.ndarray) -> np.ndarray:
    """Drop specks and threads, but keep the corners of what is left."""
    return mask & grow(erode(mask), 1)


def _surroundings(mask: np.ndarray) -> np.ndarray:
    return grow(mask, _BAND_CELLS[1]) & ~grow(mask, _BAND_CELLS[0])


def _fill_sections(mask: np.ndarray) -> np.ndarray:
    """Fill what is enclosed in any plane along an axis, since a tube's ends may be open."""
    return reduce(fill_planes, range(3), mask)
