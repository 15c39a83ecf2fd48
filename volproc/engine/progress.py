"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from datetime import timedelta

_LINE_INTERVAL_S = 10.0


def say(message: str) -> None:
    """Tell the user something, unless VOLPROC_QUIET is set."""
    if not os.environ.get("VOLPROC_QUIET"):
        print(message, file=sys.stderr, flush=True)


class Progress:
    """Counts the work of one stage, in voxels unless `unit` says otherwise."""

    def __init__(self, name: str, total: int, unit: str = "vox") -> None:
        self._name, self._total, self._unit = name, total, unit
        self._done = 0
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and not os.environ.get("VOLPROC_QUIET"):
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
        elif self._done:
            self._say()

    def _say(self) -> None:
        self._last_line = time.monotonic()
        elapsed_s = max(self._last_line - self._started, 1e-6)
        rate = max(self._done, 1) / elapsed_s
        speed = f"{rate / 1e6:,.1f} M" if self._unit == "vox" else f"{rate:,.1f} "
        left = timedelta(seconds=round((self._total - self._done) / rate))
        when = f"{left} left" if self._done < self._total else f"took {elapsed_s:.1f} s"
        say(f"{self._name}: {100 * self._done // self._total}%, {speed}{self._unit}/s, {when}")
