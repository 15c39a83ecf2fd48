"""How volumes, results and plans show themselves in a notebook."""

import base64
from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.image import Image
from volproc.io.omezarr import ZarrImage

_SIDE_PX = 384
_MAX_READ_PX = 2048
_MAX_PLANES = 64
_OBJECT_COLOUR = (47, 230, 168)


def facts_html(title: str, facts: Mapping[str, Any], beside: str = "") -> str:
    """A table of plain facts, which are escaped. `beside` is HTML to put next to it.

    >>> "&lt;b&gt;" in facts_html("Result", {"name": "<b>"})
    True
    """
    rows = "".join(
        f'<tr><th style="text-align:left">{escape(name.replace("_", " "))}</th>'
        f'<td style="text-align:left">{escape(_words(value))}</td></tr>'
        for name, value in facts.items()
        if value not in (None, (), [], {})
    )
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:1em;align-items:start">'
        f'<table><caption style="text-align:left"><b>{escape(title)}</b></caption>{rows}</table>'
        f"{beside}</div>"
    )


def thumbnail_html(image: Image, channel: int = 0, labels: Image | None = None) -> str:
    """A glance at an image, with its objects tinted. It reads little, and may be empty."""
    from imagecodecs import png_encode

    try:
        pixels, caption = _glance(image, channel)
        objects = None if labels is None else _glance(labels, 0)[0] > 0
    except VolprocError:
        return ""
    pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(pixels, [0.5, 99.9])
    shown = (255 * ((pixels - low) / (high - low or 1)).clip(0, 1))[..., None].repeat(3, axis=2)
    if objects is not None and objects.shape == pixels.shape:
        shown[objects] = 0.3 * shown[objects] + 0.7 * np.array(_OBJECT_COLOUR)
    data = base64.b64encode(png_encode(shown.astype(np.uint8))).decode()
    return (
        f'<figure style="margin:0"><img src="data:image/png;base64,{data}" alt="{caption}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def _glance(image: Image, channel: int) -> tuple[np.ndarray, str]:
    """A projection of a coarse level if there is one, or else the middle of the middle plane."""
    count = 1
    if isinstance(image, ZarrImage):
        sides = [max(level.array.shape[2:]) for level in image.levels]
        image = image.level(next((i for i, side in enumerate(sides) if side <= _SIDE_PX), -1))
        count = _MAX_PLANES if min(sides) <= _SIDE_PX else 1
    shape = image.info.shape
    wanted = tuple(map(min, shape, (1, count, _MAX_READ_PX, _MAX_READ_PX)))
    box = Box.at([(size - part) // 2 for size, part in zip(shape, wanted, strict=True)], wanted)
    step = -(-max(wanted[2:]) // _SIDE_PX)
    caption = "Maximum projection" if wanted[1] > 1 else "Middle plane"
    caption += ", in part" * (wanted[2:] != shape[2:] or 1 < wanted[1] < shape[1])
    return np.fmax.reduce(image.read(box, channel)[0, :, ::step, ::step]), caption


def _words(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_words(part)}" for name, part in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_words, value[:8])) + ", …" * (len(value) > 8)
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "unknown" if value is None else f"{value:,}" if type(value) is int else str(value)


class Facts(dict[str, Any]):
    """A dict that a notebook shows as a table."""

    def __init__(self, title: str, facts: Mapping[str, Any]) -> None:
        super().__init__(facts)
        self._title = title

    def _repr_html_(self) -> str:
        return facts_html(self._title, self)
