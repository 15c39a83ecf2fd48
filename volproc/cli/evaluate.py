"""`volproc evaluate`."""

from argparse import ArgumentParser, Namespace

import volproc
from volproc.cli.options import Reply, add_set_option, set_values


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("result", metavar="RESULT", help="a store, label image, mask or outlines")
    parser.add_argument("truth", metavar="TRUTH", help="the annotations to score it against")
    parser.add_argument("--measure", default="objects", help="objects (default), best-focus or ctc")
    parser.add_argument("--name", help="which result, if the store holds several")
    add_set_option(parser)
    group = parser.add_argument_group("the picture")
    group.add_argument("--overlay", metavar="FILE.png", help="draw found and missed objects")
    group.add_argument("--image", metavar="SOURCE", help="on this, if RESULT is not a store")
    group.add_argument("--channel", metavar="C", help="by name, or by number from 0")


def execute(args: Namespace) -> Reply:
    scores = volproc.evaluate(
        args.result,
        args.truth,
        args.measure,
        name=args.name,
        settings=set_values(args),
        overlay=args.overlay,
        image=args.image,
        channel=args.channel,
    )
    text = scores.pop("text")
    return Reply(scores, text)
