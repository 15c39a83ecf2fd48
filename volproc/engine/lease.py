"""A run's claim on its result, so that two runs never write the same files."""

from __future__ import annotations

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec
import psutil

from volproc.engine.progress import say
from volproc.errors import VolprocError
from volproc.io.location import Location, StorageError

HEARTBEAT_S = 4.0
SILENCE_S = 15.0
"""A claim from another machine that does not change for this long is a dead run's."""
_held: set[str] = set()


@dataclass(frozen=True)
class Claim:
    token: str
    host: str
    pid: int
    process_started: float
    beats: int = 0
    beat_at: float = field(default_factory=time.time)

    def is_alive_here(self) -> bool | None:
        """None if the claim's process is on another machine."""
        if self.host != socket.gethostname():
            return None
        if self.pid == os.getpid():  # a notebook outlives a run that could not give up its claim
            return self.token in _held
        try:
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.process_started) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None


def decode_claim(data: bytes | None) -> Claim | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(data or b"", type=Claim)
    return None


def holder_of(file: Location) -> Claim | None:
    """The run that seems to hold a lease. It trusts another machine's clock, so it is for show."""
    if (claim := decode_claim(file.read())) is None:
        return None
    alive = claim.is_alive_here()
    if alive is None:
        alive = time.time() - claim.beat_at < 4 * SILENCE_S
    return claim if alive else None


@dataclass(frozen=True)
class Fence:
    """Travels with each task: a worker may outlive its run, and must then write nothing."""

    file: Location
    token: str

    def check(self) -> None:
        claim = decode_claim(self.file.read())
        if claim is None:
            raise VolprocError(
                f"The run's claim {self.file} is not there. Either it was deleted, or a worker "
                "does not see the store: it must be at the same path on every node, or on S3."
            )
        if claim.token != self.token:
            raise VolprocError(f"Another run has taken over {self.file.parent}. This one stops.")


class Lease:
    def __init__(self, file: Location) -> None:
        started = psutil.Process().create_time()
        self._claim = Claim(uuid.uuid4().hex, socket.gethostname(), os.getpid(), started)
        self._file = file
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self.fence = Fence(file, self._claim.token)

    def __enter__(self) -> Fence:
        found = self._file.read()
        other = decode_claim(found)
        _held.add(self._claim.token)
        if (other and self._is_alive(other, found)) or not self._take(found):
            _held.discard(self._claim.token)
            who = f" (process {other.pid} on {other.host})" if other else ""
            raise VolprocError(
                f"Another run{who} is writing {self._file.parent.name!r} in "
                f"{self._file.parent.parent.parent}. Wait for it, stop it, or use another --name."
            )
        self._heart.start()
        return self.fence

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._heart.join()
        _held.discard(self._claim.token)
        with suppress(VolprocError):
            self.fence.check()
            self._file.delete()

    def _take(self, found: bytes | None) -> bool:
        claim = msgspec.json.encode(self._claim)
        # The other run may have ended, and taken its claim away, while we watched it.
        return self._file.swap(found, claim) or self._file.swap(None, claim)

    def _is_alive(self, other: Claim, found: bytes | None) -> bool:
        if (alive := other.is_alive_here()) is not None:
            return alive
        # Watching for a heartbeat needs no agreement between the two machines' clocks.
        say(f"Checking whether the run on {other.host} is still alive (up to {SILENCE_S:.0f} s).")
        deadline = time.monotonic() + SILENCE_S
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_S / 8)
            if (now := self._file.read()) != found:
                return now is not None
        return False

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_S):
            with suppress(StorageError):
                found = self._file.read()
                claim = decode_claim(found)
                if claim is None or claim.token != self._claim.token:
                    return
                beaten = replace(claim, beats=claim.beats + 1, beat_at=time.time())
                self._file.swap(found, msgspec.json.encode(beaten))
