"""A stage: a repeatable function, mapped over the blocks of a volume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from volproc.grid import BlockGrid
from volproc.io.location import Location
from volproc.io.zarr_array import Files


@dataclass(frozen=True)
class Outcome:
    """What a task gives back. The engine writes its files, on the worker, and then records them."""

    files: Files = field(default_factory=dict)
    value: Any = None
    """Something small and JSON-like, kept in the block's record."""
    durable: bool = True
    """False leaves the files to the system's cache. They are then checksummed after a reboot."""


@dataclass(frozen=True)
class Stage:
    name: str
    """Unique within its job."""
    grid: BlockGrid
    task: Callable[..., Outcome]
    """Called as `task(box)`, or as `task(box, payload(index))`. It must pickle."""
    fingerprint: str
    """A digest of all that the task reads. When it changes, the stage's files are deleted."""
    outputs: Sequence[Location] = ()
    """The folders that this stage alone writes, other than `job.folder(name)`."""
    setup: Files = field(default_factory=dict)
    """Files to write before the first block, such as an array's metadata."""
    only: Sequence[int] | None = None
    """The blocks to compute, if the others are known to be empty."""
    payload: Callable[[int], Any] | None = None
    """Gives a block the small data that it alone needs. Called in the coordinator."""
    gpu: bool = False
    unit: str = "vox"
    """What the grid counts, for progress."""
