"""`volproc plan`."""

from argparse import Namespace
from typing import Any

import volproc
from volproc.cli.options import Reply
from volproc.cli.results import result_options
from volproc.cli.run import configure
from volproc.engine.progress import duration_text, size_text

__all__ = ["configure", "execute"]


def execute(args: Namespace) -> Reply:
    found = volproc.plan(args.recipe, args.source, model=args.model, **result_options(args))
    images = f" in {found['sources']:,} images" if "sources" in found else ""
    lines = [f"{found['recipe']} on {found['voxels']:,} voxels{images}, into {found['store']}"]
    lines += [f"  {label:<8}{text}" for label, text in _figures(found).items()]
    lines += found["notes"] + [f"It does not fit. {problem}" for problem in found["problems"]]
    return Reply(found, "\n".join(lines))


def _figures(found: dict[str, Any]) -> dict[str, str]:
    grids = [
        f"{name} {stage['blocks']:,} of {' × '.join(map(str, _shown(stage['block'])))}"
        for name, stage in found["stages"].items()
        if "blocks" in stage
    ]
    figures = {
        "blocks": "; ".join(grids) or f"{found['blocks']:,}",
        "memory": f"{size_text(found['worker_memory_bytes'])} a worker",
    }
    if found["disk_bytes"] is not None:
        free = found["disk_free_bytes"]
        figures["disk"] = f"about {size_text(found['disk_bytes'])}"
        figures["disk"] += "" if free is None else f", of {size_text(free)} free"
    if found["seconds"] is not None:
        figures["time"] = (
            f"about {duration_text(found['seconds'])} on {found['workers']:,} worker(s)"
        )
    return figures


def _shown(block: tuple[int, ...]) -> tuple[int, ...]:
    return block[1:] if block[0] == 1 else block
