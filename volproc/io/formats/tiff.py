"""TIFF: plain stacks, BigTIFF, ImageJ hyperstacks, and the kin that tifffile knows (LSM, STK)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from volproc.grid import Shape
from volproc.io.formats import ome_tiff
from volproc.io.formats._tiff_pages import Page, PageStack, Stamp, check_last_page, open_tiff, stamp
from volproc.io.image import VoxelSize
from volproc.io.raw import c_strides
from volproc.io.series import Reader, Series, damaged, reading
from volproc.io.units import to_s, to_um

SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".lsm", ".stk")

# Resolutions below this describe a screen or a printer (72, 96, 300 dpi), not a microscope.
_MIN_CALIBRATED_DPI = 1250
_AXES = {**{axis: axis for axis in "TCZYXSMRA"}, "P": "R", "E": "C"}


def open_series(path: Path) -> list[Series]:
    file = _parse(path, stamp(path), alone=False)
    return ome_tiff.open_described(path, file.ome_xml) if file.ome_xml else list(file.series)


def open_alone(path: Path) -> list[Series]:
    """The file's own pages, whatever its OME-XML says of a larger set."""
    return list(_parse(path, stamp(path), alone=True).series)


@dataclass(frozen=True)
class _File:
    series: tuple[Series, ...] = ()
    pages: tuple[list[Page], ...] = ()
    ome_xml: str = ""


def _page_at(path: Path, file_stamp: Stamp, alone: bool, series: int, index: int) -> Page:
    return _parse(path, file_stamp, alone=alone).pages[series][index]


@lru_cache(maxsize=32)
def _parse(path: Path, file_stamp: Stamp, *, alone: bool) -> _File:
    with reading(path), open_tiff(path) as tiff:
        if tiff.pages.first.is_ome and not alone:
            return _File(ome_xml=tiff.pages.first.description)
        tiff.is_uniform = False  # or tifffile compares three pages and trusts the rest
        if tiff.pages.first.is_ome:
            tiff.is_imagej = tiff.is_mmstack = False
        found = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
        # Some tools copy a stack's header into each plane that they cut from it.
        is_cut_plane = alone and len(tiff.pages) == 1 and file_stamp[0] < 2 * found[0].nbytes
        if tiff.is_imagej and found[0].kind == "generic" and not is_cut_plane:
            raise damaged(path, "it is too short for the planes that its ImageJ header lists")
        if found[0].kind not in ("imagej", "shaped") or found[0].dataoffset is None:
            check_last_page(tiff, path)
        # Writing planes one by one makes each a series of its own.
        kinds = {(series.shape, series.dtype, series.name, len(series)) for series in found}
        if len(found) > 1 and len(kinds) == 1 and found[0].shape == found[0].keyframe.shape:
            pages = [series.pages[0] for series in found]
            shape, axes = (len(found), *found[0].shape), "Q" + found[0].axes
            found = [type(found[0])(pages, shape, found[0].dtype, axes, name=found[0].name)]
        described = [
            _describe(tiff, path, series, partial(_page_at, path, file_stamp, alone, index))
            for index, series in enumerate(found)
        ]
        return _File(tuple(series for series, _ in described), tuple(p for _, p in described))


def _describe(tiff: Any, path: Path, found: Any, page_at: Any) -> tuple[Series, list[Page]]:
    shape: Shape = tuple(found.shape)
    key = found.keyframe
    first = Page(key)
    read_into: Reader
    pages = []
    if first.raw and not found.is_multifile and found.dataoffset is not None:
        strides = c_strides(shape, first.dtype.itemsize)
        read_into = replace(first.raw, offset=found.dataoffset, strides=strides).check(shape)
        grain = (1,) * len(shape)
    else:
        held = sum(page is not None for page in found)
        listed = math.prod(shape) // math.prod(first.shape)
        if held < listed:
            raise damaged(path, f"it holds {held} of the {listed} planes that its header lists")
        pages = [Page(page) for page in found]
        read_into = PageStack(shape, first.shape, page_at)
        grain = read_into.grain(first.grain)
    series = Series(
        name=str(path),
        axes="".join(_AXES.get(axis, "Q") for axis in found.axes),
        shape=shape,
        dtype=first.dtype,
        grain=grain,
        read_into=read_into,
        files=tuple(dict.fromkeys([path, *(page.path for page in pages)])),
        title=found.name,
        rgb=first.rgb and "S" in found.axes,
        palette=_palette(key.colormap) if key.photometric == 3 else None,
        miniswhite=key.photometric == 0,
        **_calibration(tiff, key),
    )
    return series, pages


def _palette(colormap: np.ndarray | None) -> np.ndarray | None:
    if colormap is None:
        return None
    return (colormap.T >> 8 * int(colormap.max() > 255)).astype(np.uint8)


def _calibration(tiff: Any, page: Any) -> dict[str, Any]:
    if tiff.is_lsm:
        lsm = tiff.lsm_metadata
        return {
            "voxel_size_um": tuple(to_um(lsm.get(f"VoxelSize{a}"), "m") for a in "ZYX"),
            "time_step_s": to_s(lsm.get("TimeIntervall"), "s"),
            "channel_names": tuple(lsm.get("ChannelColors", {}).get("ColorNames", ())),
        }
    if tiff.is_stk and (stk := tiff.stk_metadata).get("SpatialCalibration"):
        unit = stk.get("CalibrationUnits", "")
        steps = (stk["ZDistance"][0], stk.get("YCalibration"), stk.get("XCalibration"))
        return {"voxel_size_um": tuple(map(to_um, steps, ("um", unit, unit)))}
    # tifffile's own descriptions use ImageJ's words, when they hold a calibration at all.
    described = tiff.imagej_metadata or (tiff.shaped_metadata or [{}])[0]
    return {
        "voxel_size_um": _voxel_size(page, described),
        "time_step_s": to_s(described.get("finterval"), str(described.get("tunit", "s"))),
    }


def _voxel_size(page: Any, described: dict[str, Any]) -> VoxelSize:
    unit = str(described.get("unit") or {2: "inch", 3: "cm"}.get(page.resolutionunit, ""))

    def pixel_size(tag: str, unit: str) -> float | None:
        pixels, length = page.tags.valueof(tag, (0, 0))
        size_um = to_um(length / pixels, unit) if pixels else None
        on_paper = unit.startswith("in") or "unit" not in described
        return None if size_um and on_paper and size_um > 25400 / _MIN_CALIBRATED_DPI else size_um

    y = pixel_size("YResolution", str(described.get("yunit", unit)))
    x = pixel_size("XResolution", unit)
    # ImageJ leaves out a spacing of 1, which is also what it assumes when it has none.
    z = to_um(described.get("spacing"), str(described.get("zunit", described.get("unit"))))
    return None if unit.startswith("in") and x is None else z, y, x
