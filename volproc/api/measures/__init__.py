"""The measures of `evaluate`. Each module has a dataclass `Settings` and `evaluate(request)`.

That gives a dict of scores, whose "text" says the same in words.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Request(Generic[Settings]):
    result: Any
    truth: Any
    settings: Settings
    name: str | None = None
    """Which result of a store."""
    overlay: Path | None = None
    """Where to write a picture."""
    image: Any = None
    """What to draw the picture on, if the result does not lead to it."""
    channel: int | str | None = None
