"""`volproc demo`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply, add_compute_options, compute_options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default="volproc-demo", metavar="FOLDER", help="(volproc-demo)"
    )
    add_compute_options(parser)


def execute(args: Namespace) -> Reply:
    found = volproc.demo(args.folder, **compute_options(args))
    text = (
        "Counted {count} blebs in a simulated nerve that has {true_count}: "
        "precision {precision:.3f}, recall {recall:.3f}, F1 {f1:.3f}.\n"
        "Open {report} in a browser, or {store} in napari."
    )
    return Reply(found, text.format(**found))
