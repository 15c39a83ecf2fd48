"""The public verbs, a module each."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import ParamSpec, TypeVar

from volproc.engine.compute import Compute
from volproc.errors import unknown

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


def verb(function: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """Refuse a misspelt keyword with the nearest one, be it the verb's own or of `**compute`."""
    names = list(inspect.signature(function).parameters)
    if names[-1] == "compute":
        names[-1:] = [field.name for field in fields(Compute)]

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Answer:
        for name in keywords:
            if name not in names:
                raise unknown("option", name, names)
        return function(*arguments, **keywords)

    return checked
