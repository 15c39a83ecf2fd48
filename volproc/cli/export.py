"""`volproc export`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a store, or a folder of stores")
    parser.add_argument("output", metavar="OUT", help="the file or folder to write")
    parser.add_argument("--format", help="csv, tiff, rois or ctc (by OUT's suffix)")
    parser.add_argument("--name", help="which result or, for csv, which table")
    parser.add_argument(
        "--region", nargs="+", metavar="BOX", help="for tiff: a box, such as 0:50,100:900,:"
    )
    parser.add_argument(
        "--with-image", action="store_true", help="for tiff: the image's channels, then the labels"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that differ")


def execute(args: Namespace) -> Reply:
    args.region = args.region and ",".join(args.region)
    options = ("format", "name", "region", "with_image", "overwrite")
    done = volproc.export(args.store, args.output, **{key: getattr(args, key) for key in options})
    counts = [f" ({done[unit]:,} {unit})" for unit in ("rows", "outlines") if unit in done]
    lines = [f"Wrote {done['output']}{''.join(counts)}."]
    lines += [f"Left out {member}: {reason}" for member, reason in done["failed"].items()]
    return Reply(done, "\n".join(lines), bool(done["failed"]))
