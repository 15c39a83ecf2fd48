"""Asks the workers which device they have, so that a coordinator need not import torch."""

from functools import partial

from volproc.engine.engine import Engine


def find_device(engine: Engine, wanted: str) -> str:
    """Turn "auto" into the device that the workers have, and refuse one that they lack."""
    return engine.call(partial(_resolve, wanted), gpu=wanted != "cpu")


def _resolve(wanted: str) -> str:
    from volproc.models.device import resolve_device

    return resolve_device(wanted)
