"""The wall-clock time that a training command may take. No torch here: importing it counts."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """A deadline on the monotonic clock. The default never runs out."""

    deadline_s: float = math.inf

    @classmethod
    def of(cls, minutes: float | None) -> Budget:
        """A budget that starts now."""
        return cls() if minutes is None else cls(time.monotonic() + 60 * minutes)

    @property
    def limited(self) -> bool:
        return math.isfinite(self.deadline_s)

    @property
    def left_s(self) -> float:
        return max(self.deadline_s - time.monotonic(), 0.0)

    def share(self, fraction: float = 1.0, reserve_s: float = 0.0) -> Budget:
        """A budget for the next piece of work: a share of what is left after `reserve_s`."""
        return Budget(time.monotonic() + fraction * max(self.left_s - reserve_s, 0.0))
