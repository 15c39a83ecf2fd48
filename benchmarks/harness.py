"""Times whole processes, and watches their memory."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent
VOLPROC = (sys.executable, "-m", "volproc")


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_gb: float
    """Of the process and its children together."""
    output: str
    finished: bool = True
    """False if it was stopped at its limit."""
    own_peak_gb: float = 0.0
    """Of the process alone."""


def time_process(*command: object, limit_s: float = float("inf")) -> Timing:
    with tempfile.TemporaryFile("w+") as output:
        started, peak, own_peak = time.perf_counter(), 0, 0
        process = psutil.Popen(
            list(map(str, command)), stdout=output, env=os.environ | {"VOLPROC_QUIET": "1"}
        )
        family, polls = [process], 0
        while process.poll() is None and time.perf_counter() - started < limit_s:
            with suppress(psutil.Error):
                if polls % 50 == 0:
                    family = [process, *process.children(recursive=True)]
                sizes = [member.memory_info().rss for member in family]
                peak, own_peak = max(peak, sum(sizes)), max(own_peak, sizes[0])
            polls += 1
            time.sleep(0.02)
        seconds, finished = time.perf_counter() - started, process.poll() is not None
        if not finished:
            for member in [*process.children(recursive=True), process]:
                member.kill()
            process.wait()
        elif process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return Timing(seconds, peak / 1e9, output.read(), finished, own_peak / 1e9)


def print_table(rows: list[dict]) -> None:
    """Print rows as Markdown. They need not have the same keys."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    print("| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        print(
            "| " + " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells) + " |"
        )
