"""`volproc train`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply, add_set_option, set_values


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipe", metavar="RECIPE", help="blebs, best-focus, timelapse or a TOML file"
    )
    parser.add_argument("data", metavar="DATA", nargs="+", help="annotated images, or folders")
    parser.add_argument("-o", "--output", metavar="MODEL", required=True, help="the file to write")
    parser.add_argument("--minutes", type=float, metavar="M", help="for the whole command")
    parser.add_argument("--from", dest="start", metavar="MODEL", help="a model file, or starter")
    parser.add_argument("--channel", metavar="C", help="by name, or by number from 0")
    parser.add_argument(
        "--cross-validate",
        action="store_true",
        help="best-focus: also score each animal with a model that has not seen it",
    )
    add_set_option(parser)
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--workers", type=int, metavar="N", help="CPU threads (one a core)")
    parser.add_argument("--overwrite", action="store_true", help="replace a finished model")


def execute(args: Namespace) -> Reply:
    flags = {"cross_validate": True} if args.cross_validate else {}
    result = volproc.train(
        args.recipe,
        args.data,
        args.output,
        minutes=args.minutes,
        start=args.start,
        settings={**set_values(args), **flags},
        channel=args.channel,
        seed=args.seed,
        device=args.device,
        workers=args.workers,
        overwrite=args.overwrite,
    )
    text = result.pop("text", f"Wrote {args.output}.")
    return Reply(result, text)
