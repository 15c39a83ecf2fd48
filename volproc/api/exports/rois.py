"""A result's objects as an ImageJ ROI zip: an outline for each object in each plane."""

from pathlib import Path
from typing import Any

from volproc.grid import Box
from volproc.io.image import Channel
from volproc.io.roi_writer import write_outlines
from volproc.io.tiff_file import read_slabs
from volproc.ops.result import Result

SUFFIX = ".zip"


def write(result: Result, path: Path) -> dict[str, Any]:
    labels = Channel(result.labels.image)
    planes = (plane for slab in read_slabs(labels, Box.of(labels.shape)) for plane in slab)
    is_stack = labels.shape[:2] != (1, 1)
    numbered = ((i if is_stack else None, plane) for i, plane in enumerate(planes) if plane.any())
    return {"outlines": write_outlines(path, numbered)}
