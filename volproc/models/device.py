"""Chooses the device, and sets torch up to give the same numbers on every run."""

import itertools
import threading

import torch

from volproc.errors import VolprocError

_thread = threading.local()
_turns = itertools.count()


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


def task_device(wanted: str) -> str:
    """The very device for this task, such as "cuda:1". Call it in the task, on the worker.

    A worker of volproc's own sees one GPU. Threads that see several share them out.
    """
    use_one_thread()
    device = resolve_device(wanted)
    if device == "cpu":
        return device
    # TF32 is a shortcut that nothing checks, and a kernel chosen by timing rounds by chance.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    if device != "cuda":
        return device
    if not hasattr(_thread, "turn"):
        _thread.turn = next(_turns)
    return f"cuda:{_thread.turn % torch.cuda.device_count()}"
