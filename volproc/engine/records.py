"""Completion records: which blocks of a stage are done, and which files they wrote."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice
from typing import Any, TypeVar

import msgspec
import numpy as np
import psutil

from volproc.errors import VolprocError
from volproc.grid import BlockGrid
from volproc.io.fingerprint import checksum, to_json
from volproc.io.location import Location, usable_cores
from volproc.io.zarr_array import Files

Decoded = TypeVar("Decoded")

_MERGED_BATCHES = 64
_MERGED_BLOCKS = 20_000
_NO_BATCH = -1


@dataclass(frozen=True, slots=True)
class FileRecord:
    key: str
    """The path within the store."""
    size: int
    checksum: str
    modified_ns: int = 0
    durable: bool = True

    def damage(self, root: Location) -> str | None:
        """Read the file back, and say what is wrong with it."""
        data = (root / self.key).read()
        if data is None:
            return "missing"
        if len(data) < self.size:
            return "truncated"
        return None if checksum(data) == self.checksum else "altered"

    def is_untouched(self, root: Location) -> bool:
        """Whether a local file has the size and the date that it was written with."""
        try:
            stat = os.stat(f"{root}/{self.key}")  # noqa: PTH116 (a Path costs more than the call)
        except OSError:
            return False
        same = (stat.st_size, stat.st_mtime_ns) == (self.size, self.modified_ns)
        return same and (self.durable or stat.st_mtime > _booted_at())


_booted_at = cache(psutil.boot_time)


def write_files(root: Location, files: Files, *, durable: bool = True) -> list[FileRecord]:
    """Write files that lie within `root`, and describe them."""
    contents = {Location(url).relative_to(root): data for url, data in files.items()}
    if contents:
        root.write_files(contents, durable=durable)
    return [
        FileRecord(key, len(data), checksum(data), _modified_ns(root / key), durable)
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
    span: int = 1
    """How many file numbers it stands for, once the next ones are merged into it."""

    def absorb(self, later: Batch) -> None:
        self.done += later.done
        self.blocks |= later.blocks
        self.seconds += later.seconds
        self.span += later.span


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


class _StoredBlocks(Mapping[int, BlockRecord]):
    """The records of the blocks that gave a file or a value. They stay on disk until asked for."""

    def __init__(self, folder: Location, count: int) -> None:
        self.batch_of = np.full(count, _NO_BATCH, np.int32)
        self.load = lru_cache(2)(lambda number: _decode(folder / f"{number}.json", Batch))

    def __getitem__(self, index: int) -> BlockRecord:
        number = int(self.batch_of[index])
        batch = None if number == _NO_BATCH else self.load(number)
        return (batch.blocks if batch else {})[index]

    def __iter__(self) -> Iterator[int]:
        return map(int, np.flatnonzero(self.batch_of != _NO_BATCH))

    def __len__(self) -> int:
        return int(np.count_nonzero(self.batch_of != _NO_BATCH))

    def as_stored(self) -> Iterator[tuple[int, BlockRecord]]:
        """Every record, reading each batch once."""
        for number in sorted(set(self.batch_of[self.batch_of != _NO_BATCH].tolist())):
            for index, block in (self.load(number) or Batch("")).blocks.items():
                if self.batch_of[index] == number:
                    yield index, block


class StageRecords:
    """The records of one stage, in `folder`. `header` is None if it never started."""

    def __init__(self, root: Location, folder: Location) -> None:
        self.root, self.folder = root, folder
        self.header: StageHeader | None = _decode(folder / "stage.json", StageHeader)
        self.done = np.zeros(len(self.header.grid) if self.header else 0, bool)
        self.blocks = _StoredBlocks(folder / "records", len(self.done))
        self.seconds = 0.0
        self._values: dict[int, Any] = {}
        self._fingerprint = self.header.fingerprint if self.header else ""
        self._next = 0
        while self.header and (data := self._batch_file(self._next).read()) is not None:
            try:
                batch = msgspec.json.decode(data, type=Batch)
                self._apply(batch if batch.fingerprint == self._fingerprint else Batch(""))
            except (msgspec.DecodeError, IndexError):
                self._next += 1  # its blocks are computed again
        self._pending, self._pending_lock = Batch(self._fingerprint), threading.Lock()
        self._recent = Batch(self._fingerprint, span=0)
        self._flushed_at = time.monotonic()

    @property
    def values(self) -> dict[int, Any]:
        """What each block gave, where it gave anything, in block order."""
        return {index: self._values[index] for index in sorted(self._values)}

    @property
    def complete(self) -> bool:
        return self.header is not None and int(self.done.sum()) >= self.header.needed

    @property
    def damage_file(self) -> Location:
        """Where `verify` lists damaged files, since their size and date may not give them away."""
        return self.folder / "damaged.json"

    def files(self) -> Iterator[tuple[int, FileRecord]]:
        """Each file, with the block that wrote it."""
        return ((index, file) for index, block in self.blocks.as_stored() for file in block.files)

    def suspect_blocks(self) -> list[int]:
        """The done blocks whose files are no longer as written. Only doubtful files are read."""
        if not self.blocks:
            return []
        reported = set(_decode(self.damage_file, list[str]) or ())
        listed = set() if self.root.path else self._listed_files()
        doubtful = (
            (index, file)
            for index, file in self.files()
            if file.key in reported or not (file.key in listed or file.is_untouched(self.root))
        )
        suspects: set[int] = set()
        with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
            while some := list(islice(doubtful, 1024)):
                damages = pool.map(lambda pair: pair[1].damage(self.root), some)
                suspects.update(i for (i, _), damage in zip(some, damages, strict=True) if damage)
        return sorted(suspects)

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
        """Note a done block. Another thread may be flushing."""
        with self._pending_lock:
            self._pending.done.append(index)
            if block.files or block.value is not None:
                self._pending.blocks[index] = block

    def forget(self, indices: Iterable[int]) -> None:
        """Mark blocks as not done, so that they are repeated."""
        self._pending.undone.extend(indices)
        self.flush()

    @property
    def has_pending(self) -> bool:
        return bool(self._pending.done or self._pending.undone)

    def flush(self) -> None:
        """Write what was added. If that fails, it is kept for the next try."""
        if not self.has_pending:
            return
        with self._pending_lock:
            batch, self._pending = self._pending, Batch(self._fingerprint)
        now = time.monotonic()
        batch.seconds = now - self._flushed_at
        try:
            data = to_json(batch)
            # Not durable: losing it only repeats its blocks.
            self._batch_file(self._next).write(data, durable=False)
        except BaseException:
            with self._pending_lock:
                self._pending.done += batch.done
                self._pending.blocks |= batch.blocks
                self._pending.undone += batch.undone
            raise
        self._flushed_at = now
        # Decoded, so that a value is the same whether it is fresh or resumed.
        self._apply(msgspec.json.decode(data, type=Batch))
        self._merge(batch)

    def _merge(self, batch: Batch) -> None:
        """Put a run of small batches in one file, or a day's work would leave 86,400 to read."""
        recent = self._recent
        recent.absorb(batch)
        too_many = len(recent.done) > _MERGED_BLOCKS
        if batch.undone or too_many or recent.span == _MERGED_BATCHES:
            self._recent = Batch(self._fingerprint, span=0)
        if recent.span == _MERGED_BATCHES and not batch.undone:
            first = self._next - recent.span
            self._batch_file(first).write(to_json(recent))
            self.blocks.batch_of[list(recent.blocks)] = first
            self.blocks.load.cache_clear()
            for number in range(first + 1, self._next):
                self._batch_file(number).delete()

    def _batch_file(self, number: int) -> Location:
        return self.folder / "records" / f"{number}.json"

    def _apply(self, batch: Batch) -> None:
        self.done[batch.undone] = False
        self.blocks.batch_of[batch.undone] = _NO_BATCH
        for index in batch.undone:
            self._values.pop(index, None)
        self.blocks.batch_of[list(batch.blocks)] = self._next
        self.done[batch.done] = True
        shared: dict[str, Any] = {}  # most blocks give one of a few values
        for index, block in batch.blocks.items():
            if block.value is not None:
                self._values[index] = shared.setdefault(repr(block.value), block.value)
        self.seconds += batch.seconds
        self._next += max(batch.span, 1)

    def _listed_files(self) -> set[str]:
        """The files in a remote stage's folders, which are taken on trust until `verify`."""
        if self.root.is_http or self.header is None:
            return {file.key for _, file in self.files()}
        folders = [*self.header.outputs, self.folder.relative_to(self.root)]
        return {f"{folder}/{key}" for folder in folders for key in (self.root / folder).keys()}  # noqa: SIM118


def _decode(file: Location, kind: type[Decoded]) -> Decoded | None:
    try:
        return msgspec.json.decode(file.read() or b"", type=kind)
    except msgspec.DecodeError:
        return None
