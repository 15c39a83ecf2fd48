"""A result as a Cell Tracking Challenge folder: a uint16 TIFF a frame, each numbered from 1."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from volproc.errors import VolprocError
from volproc.io.ctc import LabelStack, frames_and_depth, mask_name
from volproc.io.masks import Marks
from volproc.kernels.outlines import renumber
from volproc.ops.result import Result

SUFFIX = ""
_MAX_CELLS = 2**16 - 1


def write(result: Result, path: Path) -> dict[str, Any]:
    image = result.labels.image
    count, depth = frames_and_depth(image.info.shape)
    stack = LabelStack(Marks(image, list(range(count * depth))))
    path.mkdir()
    for frame, labels in enumerate(map(renumber, stack.read(stack.keys))):
        if labels.max() > _MAX_CELLS:
            raise VolprocError(
                f"Frame {frame} of {result.store.location} has {labels.max():,} objects, and the "
                f"Challenge's format holds {_MAX_CELLS:,}. Export with --format tiff."
            )
        tifffile.imwrite(
            path / mask_name(frame, count),
            (labels if depth > 1 else labels[0]).astype(np.uint16),
            photometric="minisblack",
            compression="lzw",
        )
    return {"frames": count}
