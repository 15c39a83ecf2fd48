"""`volproc sample`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import (
    Reply,
    add_compute_options,
    add_source_options,
    compute_options,
    source_options,
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="an image, a store or a folder of them")
    parser.add_argument("folder", metavar="FOLDER", help="nothing in it is ever replaced")
    parser.add_argument("--planes", type=int, default=20, metavar="N", help="how many in all (20)")
    parser.add_argument("--model", help="a blebs model, or starter, to draw the first outlines")
    add_source_options(parser)
    add_compute_options(parser)


def execute(args: Namespace) -> Reply:
    options = source_options(args) | compute_options(args)
    made = volproc.sample(args.source, args.folder, planes=args.planes, model=args.model, **options)
    outlines = f" and {sum(made['outlines'])} outlines" if made["outlines"] else ""
    lines = [
        f"Wrote {len(made['planes'])} planes{outlines} to {args.folder}",
        "In Fiji's ROI Manager, outline every bleb of NAME.tif and save them as NAME.zip.",
        "Move planes that have none to a folder named negatives in it, and then run:",
        f"volproc train blebs {args.folder} -o blebs.safetensors --from {args.model or 'starter'}",
    ]
    return Reply(made, "\n".join(lines))
