"""The options and the reply that `run`, `plan` and `label` share."""

from argparse import ArgumentParser, Namespace
from typing import Any

from volproc.cli.options import (
    Reply,
    add_compute_options,
    add_set_option,
    add_source_options,
    compute_options,
    set_values,
    source_options,
)


def add_ngff_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ngff", default="0.5", choices=["0.4", "0.5"], help="the OME-Zarr version of a new store"
    )


def add_result_options(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="an image, a store or a folder of them")
    parser.add_argument("-o", "--output", metavar="STORE", help="by default, an OME-Zarr SOURCE")
    parser.add_argument("--name", help="what to call the result")
    parser.add_argument(
        "--region",
        help="work only inside a box (0:50,100:900,:), ImageJ outlines or a mask; "
        "outside:FILE leaves them out",
    )
    parser.add_argument(
        "--mask", help="the same, and count by label: a label image at any resolution, or outlines"
    )
    add_set_option(parser)
    add_ngff_option(parser)
    add_source_options(parser)
    add_compute_options(parser)


def result_options(args: Namespace) -> dict[str, Any]:
    plain = {name: getattr(args, name) for name in ("output", "name", "region", "mask", "ngff")}
    return plain | source_options(args) | compute_options(args) | {"parameters": set_values(args)}


def reply_with(summary: dict[str, Any]) -> Reply:
    """Put a result's or a collection's summary into words. It may bring its own "text"."""
    failures = summary.get("failed") or {}
    made = list(summary["sources"].values()) if "sources" in summary else [summary]
    lines = [summary["text"]] if "text" in summary else list(map(_describe, made))
    if any(one.get("starter") for one in made):
        lines.append(
            "The starter weights have seen only simulations. Check the result by eye, and train "
            "on your own outlines before you publish it."
        )
    if failures:
        lines.append(f"{len(failures)} failed:")
        lines += [f"  {name}: {reason}" for name, reason in failures.items()]
    return Reply(summary, "\n".join(lines), bool(failures))


def _describe(summary: dict[str, Any]) -> str:
    if "text" in summary:
        return f"{summary['store']}: {summary['text']}"
    if "count" not in summary:
        return f"Wrote {summary['store']}"
    rejected = f" ({summary['rejected']:,} more rejected)" if summary.get("rejected") else ""
    name = summary["name"]
    regions = f"; by region in the table {name}_regions" if "regions" in summary else ""
    line = f"{summary['count']:,} objects{rejected} in {summary['store']}, as {name!r}{regions}"
    return "\n".join([line, *summary.get("notes", ())])
