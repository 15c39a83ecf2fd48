"""`volproc verify`."""

from argparse import ArgumentParser, Namespace
from typing import Any

import volproc
from volproc.cli.options import Reply, add_compute_options, compute_options

_LISTED_FILES = 20


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a store, or a folder of them")
    add_compute_options(parser)


def execute(args: Namespace) -> Reply:
    found = volproc.verify(args.store, **compute_options(args))
    stores = found["stores"].values() if "stores" in found else [found]
    lines = [line for store in stores for line in _lines(store)]
    if not found["intact"]:
        lines.append(
            "Repeat the command that made each damaged result: it redoes only those blocks."
        )
    return Reply(found, "\n".join(lines), not found["intact"])


def _lines(store: dict[str, Any]) -> list[str]:
    if "error" in store:
        return [f"{store['store']}: {store['error']}"]
    damaged = store["damaged"]
    verdict = f"{len(damaged):,} damaged" if damaged else "no damage"
    lines = [f"{store['store']}: {verdict}; {store['files']:,} files compared with their checksums"]
    lines += [f"  {d['result']}: {d['file']} is {d['problem']}" for d in damaged[:_LISTED_FILES]]
    if len(damaged) > _LISTED_FILES:
        lines.append(f"  and {len(damaged) - _LISTED_FILES:,} more, which --json lists")
    return lines + [f"  {name} is not finished" for name in store["unfinished"]]
