"""The one kind of exception that a user is meant to read."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_MAX_PROBLEMS_SHOWN = 50


class VolprocError(Exception):
    """A problem that the user can fix. The message says what, where, and how."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> VolprocError:
    """Build the error for a name that is not among the choices, with the nearest one.

    >>> print(unknown("recipe", "bleb", ["blebs", "timelapse"]))
    Unknown recipe 'bleb'. Did you mean 'blebs'? The choices are: blebs, timelapse.
    """
    choices = list(choices)
    nearest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return VolprocError(f"Unknown {kind} {name!r}.{hint} The choices are: {', '.join(choices)}.")


def refuse_all(problems: Sequence[str], subject: str) -> None:
    """Raise one error that names every problem, if there are any, so that one round mends them."""
    if len(problems) == 1:
        raise VolprocError(problems[0])
    if problems:
        shown = "".join(f"\n- {problem}" for problem in problems[:_MAX_PROBLEMS_SHOWN])
        more = "\n- and more" * (len(problems) > _MAX_PROBLEMS_SHOWN)
        raise VolprocError(f"{subject} has {len(problems)} problems:{shown}{more}")
