"""`volproc export`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply


def span(text: str) -> slice:
    start, stop = (int(end) if end else None for end in text.split(":"))
    return slice(start, stop)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a store, or a folder of stores")
    parser.add_argument("output", metavar="OUT", help="the file or folder to write")
    parser.add_argument("--format", help="csv, tiff, rois or ctc (by OUT's suffix)")
    parser.add_argument("--name", help="which result or, for csv, which table")
    parser.add_argument(
        "--region", nargs=3, type=span, metavar=("Z0:Z1", "Y0:Y1", "X0:X1"), help="for tiff"
    )
    parser.add_argument(
        "--with-image", action="store_true", help="for tiff: the image's channels, then the labels"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that differ")


def execute(args: Namespace) -> Reply:
    options = ("format", "name", "region", "with_image", "overwrite")
    done = volproc.export(args.store, args.output, **{key: getattr(args, key) for key in options})
    counts = [f" ({done[unit]:,} {unit})" for unit in ("rows", "outlines") if unit in done]
    lines = [f"Wrote {done['output']}{''.join(counts)}."]
    lines += [f"Left out {member}: {reason}" for member, reason in done["failed"].items()]
    return Reply(done, "\n".join(lines), bool(done["failed"]))
