"""PNG, BMP and JPEG pictures. Palette pictures give their indices, as in ImageJ."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.io.raw import TRUNCATED, RawArray
from volproc.io.series import Reader, Region, Series, damaged

SUFFIXES = (".png", ".bmp", ".jpg", ".jpeg")

_PNG_END = b"IEND\xaeB`\x82"
_MAX_DEFLATE_RATIO = 1032


def _open(path: Path) -> Any:
    # `PIL.Image.open` refuses planes of the size that light sheets make. `Series` has our limit.
    from PIL import BmpImagePlugin, JpegImagePlugin, PngImagePlugin

    kinds = {".png": PngImagePlugin.PngImageFile, ".bmp": BmpImagePlugin.BmpImageFile}
    return kinds.get(path.suffix.lower(), JpegImagePlugin.JpegImageFile)(path)


def _decode(path: Path, region: Region, out: np.ndarray) -> None:
    with _open(path) as picture:
        out[...] = np.asarray(picture)[region]


def _decode_png(path: Path, region: Region, out: np.ndarray) -> None:
    import imagecodecs

    # Transparency that is stated apart from the pixels comes back as one more sample.
    values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    out[...] = values[region] if len(region) == 3 else values[..., 0][region]


def _check_png(path: Path, pixels: int) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - 4096, 0))
        if _PNG_END not in file.read() or pixels > 8 * _MAX_DEFLATE_RATIO * size:
            raise damaged(path, TRUNCATED)


def _bmp_rows(path: Path, tile: Any, shape: tuple[int, ...]) -> RawArray:
    layout, row_bytes, direction = tile.args
    offset = tile.offset + (shape[0] - 1) * row_bytes * (direction < 0)
    strides: tuple[int, ...] = (direction * row_bytes, 1)
    if layout.startswith("BGR"):
        offset, strides = offset + 2, (direction * row_bytes, len(layout), -1)
    return RawArray(path, offset, np.dtype("uint8"), strides).check(shape)


def open_series(path: Path) -> list[Series]:
    from PIL import ImageMode

    with _open(path) as picture:
        if getattr(picture, "n_frames", 1) > 1:
            raise VolprocError(f"{path} is an animation. Save its frames as a TIFF stack.")
        mode, tile = ImageMode.getmode(picture.mode), picture.tile[0]
        samples = len(mode.bands)
        shape = grain = (picture.height, picture.width, samples)[: 2 + (samples > 1)]
        dtype = np.dtype(mode.typestr)
        read_into: Reader = partial(_decode, path)
        if picture.format == "PNG":
            _check_png(path, picture.height * picture.width)
            if ";16" in tile.args:  # Pillow keeps only the high byte of 16-bit colour
                dtype = np.dtype("uint16")
                shape = grain = (*shape[:2], 2) if tile.args.startswith("LA") else shape
            if ";16" in tile.args or tile.args in ("L", "RGB", "RGBA"):
                read_into = partial(_decode_png, path)
        elif tile.codec_name == "raw" and tile.args[0] in ("L", "P", "BGR", "BGRX"):
            read_into, grain = _bmp_rows(path, tile, shape), (1, 1, samples)[: len(shape)]
        series = Series(
            name=str(path),
            axes="YXS"[: len(shape)],
            shape=shape,
            dtype=dtype,
            grain=grain,
            read_into=read_into,
            files=(path,),
            rgb=picture.mode.startswith("RGB"),
            palette=_palette(picture.palette) if picture.mode == "P" else None,
        )
    return [series]


def _palette(palette: Any) -> np.ndarray:
    layout, data = palette.getdata()
    entries = np.frombuffer(data, np.uint8).reshape(-1, len(layout))
    return entries[:, [layout.index(colour) for colour in "RGB"]]
