"""`volproc run`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply
from volproc.cli.results import add_result_options, reply_with, result_options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipe", metavar="RECIPE", help="blebs, best-focus, timelapse, nerve-profile or FILE.toml"
    )
    parser.add_argument("--model", help="a file from `volproc train`, or `starter` for blebs")
    add_result_options(parser)


def execute(args: Namespace) -> Reply:
    result = volproc.run(args.recipe, args.source, model=args.model, **result_options(args))
    return reply_with(result.summary)
