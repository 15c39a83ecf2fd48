"""The command line: parses, calls the Python API, prints.

Each command is a module with `configure(parser)` and `execute(args) -> Reply`. Only the chosen
one is imported.
"""

import argparse
import gc
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from itertools import takewhile
from typing import Any, NoReturn

from volproc import __version__
from volproc.cli.options import Reply
from volproc.errors import VolprocError, unknown

COMMANDS = {
    "demo": "count the blebs in a simulated nerve, and score the count",
    "info": "describe an image, a store or a folder of them",
    "ingest": "convert an image to OME-Zarr",
    "run": "run a recipe: blebs, best-focus, timelapse, nerve-profile or a TOML file",
    "plan": "estimate a run's blocks, memory, disk and time; writes nothing",
    "predict": "store a network's probabilities",
    "label": "label and measure the objects in a mask or in probabilities",
    "status": "show what is finished in a store, and what is left",
    "verify": "read a store back and look for damage",
    "train": "train a model on annotated images",
    "sample": "write planes of a volume to outline in Fiji",
    "evaluate": "score a result against the truth",
    "export": "write a result as CSV, TIFF, ImageJ outlines or Challenge masks",
    "report": "write an HTML report on one store or several",
    "bench": "measure what this machine or cluster can do",
}
INTERRUPTED_STATUS = 130


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A misspelt option is named first: argparse would blame whatever is then missing."""
        options = [option for option in self._option_string_actions if option.startswith("--")]
        given = takewhile("--".__ne__, args if self.get_default("execute") else ())
        for option in (word.partition("=")[0] for word in given if word.startswith("--")):
            if option not in options:
                raise unknown("option", option, options)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise VolprocError(f"{message}. See `{self.prog} --help`.")


def build_parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser, with the options of `commands` alone."""
    parser = _Parser(prog="volproc", description="Count objects in whole-organ microscopy.")
    parser.add_argument("--version", action="version", version=f"volproc {__version__}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = choices.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in commands:
            module = import_module(f"volproc.cli.{name}")
            module.configure(command)
            command.add_argument("--json", action="store_true", help="print one JSON object")
            command.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
            raise unknown("command", argv[0], COMMANDS)
        args = build_parser(argv[:1]).parse_args(argv or ["--help"])
        with redirect_stdout(sys.stderr):  # a user's own code may print
            reply: Reply = args.execute(args)
    except (VolprocError, OSError) as error:
        return _fail(str(error), "--json" in argv, 1)
    except KeyboardInterrupt:
        message = "Stopped. Finished work is kept: repeat the command to go on."
        return _fail(message, "--json" in argv, INTERRUPTED_STATUS)
    from volproc.io.fingerprint import to_json

    with suppress(BrokenPipeError):  # as under `| head`
        print(to_json(reply.data).decode() if args.json else reply.text, flush=True)
    return int(reply.failed)


def _fail(message: str, as_json: bool, status: int) -> int:
    print(f"volproc: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    return status


def console() -> NoReturn:
    """The `volproc` program."""
    # Importing torch makes a million objects. Scanning them for cycles, while they load and again
    # at exit, would take most of a second.
    gc.set_threshold(200_000, 50, 100)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    status = main()
    gc.freeze()
    sys.exit(status)
