"""Options that several commands share, and what a command gives back."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from typing import Any

from volproc.errors import VolprocError


@dataclass(frozen=True)
class Reply:
    data: dict[str, Any]
    """Printed under --json."""
    text: str
    failed: bool = False


def add_source_options(parser: ArgumentParser, *, channel: bool = True) -> None:
    """Add the options that say how to read SOURCE."""
    group = parser.add_argument_group("reading the source")
    group.add_argument(
        "--voxel-size",
        dest="voxel_size_um",
        nargs=3,
        type=float,
        metavar=("Z", "Y", "X"),
        help="in micrometres, in place of what the source states",
    )
    group.add_argument("--series", type=int, metavar="N", help="which series, from 0")
    group.add_argument("--axes", help="what the source's axes are, such as ZYX or TYX")
    if channel:
        group.add_argument("--channel", metavar="C", help="by name, or by number from 0")


def source_options(args: Namespace) -> dict[str, Any]:
    return _picked(args, "voxel_size_um", "series", "axes", "channel")


def add_compute_options(parser: ArgumentParser) -> None:
    """Add the options of every command that computes."""
    group = parser.add_argument_group("computing")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="on this machine (one a core)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="on a running Dask cluster")
    where.add_argument("--cluster", metavar="FILE", help="on the cluster that a TOML file sets up")
    group.add_argument(
        "--block", nargs=3, type=int, metavar=("Z", "Y", "X"), help="a task's size, in voxels"
    )
    group.add_argument("--device", default="auto", help="auto, cpu or cuda")
    group.add_argument("--exact", action="store_true", help="take no shortcuts")
    group.add_argument("--overwrite", action="store_true", help="replace a different result")


def compute_options(args: Namespace) -> dict[str, Any]:
    return _picked(args, "workers", "scheduler", "cluster", "block", "device", "exact", "overwrite")


def add_set_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="assignments",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a parameter; may be repeated",
    )


def set_values(args: Namespace) -> dict[str, str]:
    """The parameters given by --set, still as text."""
    values = {}
    for assignment in args.assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise VolprocError(f"--set {assignment} has no value. Write it as --set KEY=VALUE.")
        values[key.strip()] = value.strip()
    return values


def _picked(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}
