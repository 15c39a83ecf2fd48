"""`volproc bench`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply, add_compute_options, compute_options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default=".", metavar="FOLDER", help="on the storage to measure (.)"
    )
    add_compute_options(parser)


def execute(args: Namespace) -> Reply:
    found = volproc.bench(args.folder, **compute_options(args))
    lines = [
        f"{found['voxels'] / 1e6:,.0f} Mvox of simulated nerve, "
        f"{found['workers']} workers, {found['device']}:",
        *(
            f"  {name:<26}{stage['mvox_s']:>9,.0f} Mvox/s"
            for name, stage in found["stages"].items()
        ),
        f"This machine reads {found['read_mvox_s']:,.0f} Mvox/s of a store just written, and its "
        f"cores do {found['multiply_adds_g_s']:,.0f} billion multiply-adds a second.",
        found["limit"],
    ]
    return Reply(found, "\n".join(lines))
