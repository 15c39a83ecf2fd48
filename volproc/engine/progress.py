"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LINE_INTERVAL_S = 10.0
_SHORT_S = 1.0
_quiet = ContextVar("quiet", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def is_quiet() -> bool:
    return _quiet.get() or bool(os.environ.get("VOLPROC_QUIET"))


def duration_text(seconds: float) -> str:
    """
    >>> [duration_text(seconds) for seconds in (0.34, 75, 600, 9000, 400_000)]
    ['0.3 s', '75 s', '10 min', '2.5 h', '4.6 days']
    """
    for unit, unit_s, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 0)):
        if (count := max(seconds, 0) / unit_s) >= least:
            return f"{count:,.{int(count < 10)}f} {unit}"
    return "an unknown time"


def say(message: str) -> None:
    """Tell the user something, unless VOLPROC_QUIET is set."""
    if not is_quiet():
        print(message, file=sys.stderr, flush=True)


class Progress:
    """Counts the work of one stage, in voxels unless `unit` says otherwise."""

    def __init__(
        self, name: str, total: int, unit: str = "vox", *, report_short: bool = True
    ) -> None:
        self._report_short = report_short
        self._name, self._total, self._unit = name, total, unit
        self._done = 0
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr is not None and sys.stderr.isatty() and not is_quiet():
            from tqdm import tqdm

            self._bar = tqdm(desc=name, total=total, unit=unit, unit_scale=True, delay=0.2)

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() - self._last_line > _LINE_INTERVAL_S and self._done < self._total:
            self._say()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._done and (self._report_short or time.monotonic() - self._started > _SHORT_S):
            self._say()

    def _say(self) -> None:
        self._last_line = time.monotonic()
        elapsed_s = max(self._last_line - self._started, 1e-6)
        rate = max(self._done, 1) / elapsed_s
        speed = f"{rate / 1e6:,.1f} M" if self._unit in ("vox", "B") else f"{rate:,.1f} "
        left = duration_text((self._total - self._done) / rate)
        when = f"{left} left" if self._done < self._total else f"took {duration_text(elapsed_s)}"
        say(f"{self._name}: {100 * self._done // self._total}%, {speed}{self._unit}/s, {when}")


def size_text(count: float) -> str:
    """
    >>> size_text(999), size_text(1.5e9), size_text(2e13)
    ('999 B', '1.5 GB', '20 TB')
    """
    power = min(int(math.log10(max(count, 1))) // 3, 5)
    return f"{float(f'{count / 1000**power:.3g}'):g} {' kMGTP'[power].strip()}B"
