"""Where and how a command computes."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from volproc.errors import VolprocError, unknown
from volproc.grid import Shape, round_up

MAX_WORKERS = 4096


@dataclass(frozen=True)
class Compute:
    """The options that every verb that computes takes as keywords."""

    workers: int | None = None
    """How many on this machine. By default, one a core."""
    scheduler: Any = None
    """The address of a running Dask scheduler, or a `distributed.Client`."""
    cluster: str | os.PathLike[str] | None = None
    """A cluster file."""
    block: Sequence[int] | None = None
    """(z, y, x), in voxels. In a 2D time-lapse, the first counts frames."""
    device: str = "auto"
    exact: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if sum(place is not None for place in (self.workers, self.scheduler, self.cluster)) > 1:
            raise VolprocError("Give only one of --workers, --scheduler and --cluster.")
        if self.workers is not None and not (
            _is_count(self.workers) and self.workers <= MAX_WORKERS
        ):
            raise VolprocError(f"--workers must be from 1 to {MAX_WORKERS}, not {self.workers}.")
        if self.block is not None and not (
            len(self.block) == 3 and all(map(_is_count, self.block))
        ):
            raise VolprocError(f"--block takes three positive whole numbers, not {self.block}.")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(self.device)):
            raise unknown("device", str(self.device), ["auto", "cpu", "cuda"])

    def block_for(self, shape: Shape) -> Shape | None:
        """The block that was asked for, on (t, z, y, x), for a volume of `shape`."""
        if self.block is None:
            return None
        depth, height, width = map(int, self.block)
        leading = (depth, 1) if shape[1] == 1 < shape[0] else (1, depth)
        # Far past the volume's edge, a block would only inflate the index of its shard.
        return tuple(
            min(side, round_up(size, 1024))
            for side, size in zip((*leading, height, width), shape, strict=True)
        )


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 1
