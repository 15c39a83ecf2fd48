"""`volproc ingest`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import (
    Reply,
    add_compute_options,
    add_source_options,
    compute_options,
    source_options,
)
from volproc.cli.results import add_ngff_option, reply_with


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="an image, or a folder of them")
    parser.add_argument("output", metavar="STORE", help="the OME-Zarr store to write")
    parser.add_argument(
        "--channel-names", nargs="+", metavar="NAME", help="in order, in place of the source's"
    )
    add_ngff_option(parser)
    add_source_options(parser, channel=False)
    add_compute_options(parser)


def execute(args: Namespace) -> Reply:
    options = source_options(args) | compute_options(args) | {"channel_names": args.channel_names}
    return reply_with(volproc.ingest(args.source, args.output, ngff=args.ngff, **options).summary)
