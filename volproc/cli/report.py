"""`volproc report`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import volproc
from volproc.cli.options import Reply


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("stores", nargs="+", metavar="STORE", help="a store, or a folder of stores")
    parser.add_argument("-o", "--output", metavar="FILE.html", default="report.html")
    parser.add_argument("--name", help="which result; by default, all")
    parser.add_argument(
        "--sheet",
        "--samples",
        metavar="FILE.csv",
        help="compare groups: a CSV with sample, animal, group and perhaps origin_um",
    )
    parser.add_argument("--tables", metavar="FOLDER", help="write the table behind each plot here")
    parser.add_argument(
        "--allow-mixed", action="store_true", help="compare results of different models or rules"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that are in the way"
    )


def execute(args: Namespace) -> Reply:
    options = ("name", "sheet", "tables", "allow_mixed", "overwrite")
    done = volproc.report(args.stores, args.output, **{key: getattr(args, key) for key in options})
    lines = [f"Wrote {done['output']} ({done['bytes'] / 1e6:.1f} MB)."]
    lines += [f"Its tables are in {Path(file).parent}." for file in done["tables"][:1]]
    lines += done["notes"]
    lines += [f"Left out {name}: {reason}" for name, reason in done["failed"].items()]
    return Reply(done, "\n".join(lines), bool(done["failed"]))
