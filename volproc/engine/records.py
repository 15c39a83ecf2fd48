"""Completion records: which blocks of a stage are done, and which files they wrote."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from volproc.errors import VolprocError
from volproc.grid import BlockGrid
from volproc.io.fingerprint import checksum, to_json
from volproc.io.location import Location
from volproc.io.zarr_array import Files


@dataclass(frozen=True, slots=True)
class FileRecord:
    key: str
    """The path within the store."""
    size: int
    checksum: str
    modified_ns: int = 0

    def damage(self, root: Location) -> str | None:
        """Read the file back, and say what is wrong with it."""
        data = (root / self.key).read()
        if data is None:
            return "missing"
        if len(data) < self.size:
            return "truncated"
        return None if checksum(data) == self.checksum else "altered"

    def looks_intact(self, root: Location) -> bool:
        """A local file is read only if it was touched. Remote ones are left to `verify`."""
        path = (root / self.key).path
        if path is None:
            return True
        if not path.is_file():
            return False
        stat = path.stat()
        return (stat.st_size, stat.st_mtime_ns) == (self.size, self.modified_ns) or not self.damage(
            root
        )


def write_files(root: Location, files: Files) -> list[FileRecord]:
    """Write files that lie within `root`, and describe them."""
    contents = {Location(url).relative_to(root): data for url, data in files.items()}
    if contents:
        root.write_files(contents)
    return [
        FileRecord(key, len(data), checksum(data), _modified_ns(root / key))
        for key, data in contents.items()
    ]


def _modified_ns(file: Location) -> int:
    return file.path.stat().st_mtime_ns if file.path else 0


@dataclass(frozen=True, slots=True)
class BlockRecord:
    files: list[FileRecord]
    value: Any = None


@dataclass
class Batch:
    """One record file. Later batches override earlier ones."""

    fingerprint: str
    done: list[int] = field(default_factory=list)
    blocks: dict[int, BlockRecord] = field(default_factory=dict)
    """Those of the done blocks that gave a file or a value."""
    undone: list[int] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True)
class StageHeader:
    fingerprint: str
    shape: tuple[int, ...]
    block: tuple[int, ...]
    needed: int
    """How many of the blocks the stage computes."""
    outputs: list[str]
    """The folders, within the store, that hold this stage's files and no other's."""
    setup: list[FileRecord]
    """The files that were written before the first block."""

    @property
    def grid(self) -> BlockGrid:
        return BlockGrid(self.shape, self.block)


class StageRecords:
    """The records of one stage, in `folder`. `header` is None if it never started."""

    def __init__(self, root: Location, folder: Location) -> None:
        self.root, self.folder = root, folder
        self.header: StageHeader | None = _decode(folder / "stage.json", StageHeader)
        self.done = np.zeros(len(self.header.grid) if self.header else 0, bool)
        self.blocks: dict[int, BlockRecord] = {}
        self.seconds = 0.0
        self._batches = 0
        while self.header and (data := self._batch_file().read()) is not None:
            self._batches += 1
            try:
                batch = msgspec.json.decode(data, type=Batch)
            except msgspec.DecodeError:
                continue  # its blocks are computed again
            if batch.fingerprint == self.header.fingerprint:
                self._apply(batch)
        self._pending = Batch(self.header.fingerprint if self.header else "")
        self._flushed_at = time.monotonic()

    @property
    def values(self) -> dict[int, Any]:
        """What each block gave, where it gave anything, in block order."""
        return {i: b.value for i, b in sorted(self.blocks.items()) if b.value is not None}

    @property
    def complete(self) -> bool:
        return self.header is not None and int(self.done.sum()) >= self.header.needed

    def files(self) -> Iterator[tuple[int, FileRecord]]:
        """Each file, with the block that wrote it."""
        return ((index, file) for index, block in self.blocks.items() for file in block.files)

    def suspect_blocks(self) -> list[int]:
        """The done blocks whose files are no longer what was written."""
        return sorted({index for index, file in self.files() if not file.looks_intact(self.root)})

    def erase(self) -> None:
        """Delete the records and then the files, so that no record outlives its data."""
        (self.folder / "records").delete_folder()
        for key in self.header.outputs if self.header else ():
            if (
                not key
                or key.startswith("/")
                or {"..", "."} & set(key.replace("\\", "/").split("/"))
            ):
                raise VolprocError(f"{self.folder} names the folder {key!r}, outside its store.")
            (self.root / key).delete_folder()
        self.folder.delete_folder()

    def add(self, index: int, block: BlockRecord) -> None:
        self._pending.done.append(index)
        if block.files or block.value is not None:
            self._pending.blocks[index] = block

    def forget(self, indices: list[int]) -> None:
        """Mark blocks as not done, so that the next run repeats them."""
        self._pending.undone.extend(indices)
        self.flush()

    def since_flush_s(self) -> float:
        return time.monotonic() - self._flushed_at

    def flush(self) -> None:
        batch = self._pending
        if batch.done or batch.undone:
            batch.seconds = self.since_flush_s()
            data = to_json(batch)
            self._batch_file().write(data, durable=False)  # losing it only repeats its blocks
            self._batches += 1
            # Decoded, so that a value is the same whether it is fresh or resumed.
            self._apply(msgspec.json.decode(data, type=Batch))
            self._pending = Batch(batch.fingerprint)
        self._flushed_at = time.monotonic()

    def _batch_file(self) -> Location:
        return self.folder / "records" / f"{self._batches}.json"

    def _apply(self, batch: Batch) -> None:
        self.done[batch.undone] = False
        for index in batch.undone:
            self.blocks.pop(index, None)
        self.done[batch.done] = True
        self.blocks.update(batch.blocks)
        self.seconds += batch.seconds


def _decode(file: Location, kind: type[StageHeader]) -> StageHeader | None:
    try:
        return msgspec.json.decode(file.read() or b"", type=kind)
    except msgspec.DecodeError:
        return None
