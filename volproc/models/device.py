"""Chooses the device, and sets torch up to give the same numbers on every run."""

import torch

from volproc.errors import VolprocError


def resolve_device(wanted: str) -> str:
    """Turn "auto" into a device that this process has, and refuse one that it lacks."""
    count = torch.cuda.device_count() if wanted != "cpu" else 0
    if wanted == "auto":
        return "cuda" if count else "cpu"
    if wanted != "cpu" and int(wanted.partition(":")[2] or 0) >= count:
        raise VolprocError(
            f"--device {wanted} was asked for, and torch finds {count} CUDA devices here. "
            "Use --device cpu, or run where there is a GPU and a CUDA build of torch."
        )
    return wanted


def use_one_thread() -> None:
    """Call this in each task. Workers share the cores, and sums depend on the thread count."""
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
