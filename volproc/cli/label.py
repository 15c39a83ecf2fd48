"""`volproc label`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply
from volproc.cli.results import add_result_options, reply_with, result_options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threshold", type=float, default=0.0, metavar="T", help="take voxels above T (0)"
    )
    parser.add_argument("--connectivity", type=int, default=26, choices=[6, 18, 26])
    parser.add_argument("--rules", choices=["blebs"], help="open each plane, and apply the rules")
    add_result_options(parser)


def execute(args: Namespace) -> Reply:
    chosen = {name: getattr(args, name) for name in ("threshold", "connectivity", "rules")}
    return reply_with(volproc.label(args.source, **chosen, **result_options(args)).summary)
