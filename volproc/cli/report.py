"""`volproc report`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("stores", nargs="+", metavar="STORE", help="a store, or a folder of stores")
    parser.add_argument("-o", "--output", metavar="FILE.html", default="report.html")
    parser.add_argument("--name", help="which result; by default, all")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is no report")


def execute(args: Namespace) -> Reply:
    options = ("name", "overwrite")
    done = volproc.report(args.stores, args.output, **{key: getattr(args, key) for key in options})
    lines = [f"Wrote {done['output']} ({done['bytes'] / 1e6:.1f} MB).", *done["notes"]]
    lines += [f"Left out {name}: {reason}" for name, reason in done["failed"].items()]
    return Reply(done, "\n".join(lines), bool(done["failed"]))
