"""`volproc status`."""

from argparse import ArgumentParser, Namespace
from typing import Any

import volproc
from volproc.cli.options import Reply
from volproc.engine.progress import duration_text

_ADVICE = {
    "stopped": "stopped before its end. Repeat its command to go on",
    "damaged": "damaged. Repeat its command to repair it",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a store, or a folder of them")


def execute(args: Namespace) -> Reply:
    found = volproc.status(args.store)
    stores = found["stores"].values() if "stores" in found else [found]
    lines = [line for store in stores for line in _store_lines(store, brief="stores" in found)]
    if "stores" in found:
        lines.append(f"{sum(s['finished'] for s in stores):,} of {len(stores):,} stores finished.")
    return Reply(found, "\n".join(lines))


def _store_lines(store: dict[str, Any], *, brief: bool) -> list[str]:
    lines = [store["store"]]
    if not store.get("results"):
        lines.append(f"  {store.get('error', 'volproc has computed nothing here.')}")
    for name, result in store.get("results", {}).items():
        lines.append(f"  {name}: {_state(result)}")
        if not (brief and result["state"] == "finished"):
            lines += [_stage_line(*stage) for stage in result["stages"].items()]
    return lines


def _state(result: dict[str, Any]) -> str:
    if result["state"] == "running":
        return f"running (process {result['pid']} on {result['host']})"
    count = result.get("summary", {}).get("count")
    counted = "" if count is None else f", {count:,} objects"
    return _ADVICE.get(result["state"], f"finished {result.get('finished')}{counted}")


def _stage_line(name: str, stage: dict[str, Any]) -> str:
    left = f", about {duration_text(stage['seconds_left'])} left" if stage["seconds_left"] else ""
    blocks = f"{stage['done']:,} of {stage['blocks']:,} blocks"
    return f"    {name:<12}{blocks:>24} in {duration_text(stage['seconds'])}{left}"
