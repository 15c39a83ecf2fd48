"""`volproc predict`."""

from argparse import ArgumentParser, Namespace
from typing import Any

import volproc
from volproc.cli.options import (
    Reply,
    add_compute_options,
    add_source_options,
    compute_options,
    source_options,
)
from volproc.cli.results import add_ngff_option, reply_with

_PASSED_ON = (
    *("model", "name", "dtype", "ngff"),
    *("dimensions", "normalise", "activation", "keep", "tile", "halo", "overlap"),
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="an image, a store or a folder of them")
    parser.add_argument("-o", "--output", metavar="STORE", help="by default, an OME-Zarr SOURCE")
    parser.add_argument(
        "--model",
        required=True,
        help="a blebs model, starter, or package:function that returns a torch.nn.Module",
    )
    parser.add_argument("--name", default="probabilities", help="what to call the prediction")
    parser.add_argument("--channel", nargs="+", metavar="C", help="the inputs (all channels)")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "uint8"], help="uint8 stores 0 to 255"
    )
    own = parser.add_argument_group("your own network")
    own.add_argument("--dimensions", type=int, choices=[2, 3], help="(as its convolutions have)")
    own.add_argument(
        "--normalise", help="none (default), tissue, CENTRE,SPREAD or package:function"
    )
    own.add_argument("--activation", help="none, sigmoid or softmax (added if it gives logits)")
    for name, summary in {
        "keep": "the outputs to store, from 0 (all)",
        "tile": "its input size, for all axes or for each",
        "halo": "the margin of each tile to throw away (measured)",
        "overlap": "how far to blend tiles (only if it cannot be seam-free)",
    }.items():
        own.add_argument(f"--{name}", nargs="+", type=int, metavar="N", help=summary)
    add_ngff_option(parser)
    add_source_options(parser, channel=False)
    add_compute_options(parser)


def execute(args: Namespace) -> Reply:
    options = {name: getattr(args, name) for name in _PASSED_ON}
    options |= source_options(args) | compute_options(args)
    summary = volproc.predict(args.source, args.output, **options).summary
    if "sources" in summary:
        return reply_with(summary)
    return Reply(summary, reply_with(summary | {"text": _describe(summary)}).text)


def _describe(summary: dict[str, Any]) -> str:
    threshold = summary.get("threshold", 0.5) * (255 if summary["dtype"] == "uint8" else 1)
    options = f"--threshold {threshold:g}"
    if summary["outputs"] > 1:
        options += " --channel 1"
    if "threshold" in summary:
        options += " --rules blebs"
    path = summary["path"]
    return f"Wrote {path}\nFind the objects in it with: volproc label {path} {options}"
