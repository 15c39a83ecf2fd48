"""Runs the benchmarks, prints one table, and draws the README's chart.

python benchmarks/run.py FOLDER [PART...] [--axons PLANES] [--chart docs/speed.svg]

FOLDER takes about 15 GB of inputs. Inputs and each part's rows are kept there, so parts can be run
one at a time. The peers come with `pip install '.[benchmark]'`.
"""

import argparse
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import ingest
import main_job
import operations
import training_step
from harness import VOLPROC, print_table, time_process

import volproc

PEERS = ["MONAI", "patchworks", "dask-image"]
CHARTED = ("main job", "label and measure, beside patchworks")


def made_once(folder: Path, prepare: Callable[[Path], None]) -> Path:
    if not (folder / "prepared").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        prepare(folder)
        (folder / "prepared").touch()
    return folder


def start_up() -> Iterator[dict]:
    timing = min((time_process(*VOLPROC, "--help") for _ in range(3)), key=lambda t: t.seconds)
    yield {"work": "volproc --help", "s": timing.seconds}


def formats(folder: Path) -> Iterator[dict]:
    for source in sorted((folder / "formats").iterdir()):
        seconds, _, _ = ingest.measure([*VOLPROC, "ingest"], source, folder / "timed.ome.zarr")
        mvox = math.prod(volproc.info(source)["shape"]) / 1e6
        yield {"work": f"ingest {source.name}", "s": seconds, "Mvox/s": mvox / seconds}


def training() -> Iterator[dict]:
    for case in training_step.CASES:
        plain_ms, ours_ms = training_step.compare(*case)
        yield {
            "work": f"a training step, {case[0]} × {case[1]} px",
            "s": ours_ms / 1000,
            "against": f"plain torch {plain_ms / 1000:.3f} s",
            "ratio": plain_ms / ours_ms,
        }


def part(
    name: str, folder: Path, axons: Path | None, peers: list[str]
) -> Callable[[], Iterable[dict]]:
    """Make a part's inputs, and give the function that times it."""
    if name in ("nerve", "solid", "axons"):
        return partial(main_job.blebs, main_job.stored(folder, name, axons), peers)
    if name == "label":
        return partial(main_job.labelling, main_job.stored(folder, "mask"))
    if name in operations.NERVES:
        return partial(operations.operations, made_once(folder / "ops", operations.prepare), name)
    if name == "formats":
        return partial(formats, made_once(folder / "ingest", ingest.prepare))
    return {"start-up": start_up, "training": training}[name]


def draw_chart(rows: list[dict], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in rows if "ratio" in row and row["work"].startswith(CHARTED)][::-1]
    figure = Figure((7.5, 0.9 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["work"] for row in rows], [row["ratio"] for row in rows], color="#1f7a8c")
    axes.bar_label(bars, [f"{row['ratio']:.1f}×  ({row['s']:.1f} s)" for row in rows], padding=4)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set(
        xlabel="times as fast as the fastest peer (128×2048×2048, whole process)", xmargin=0.25
    )
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    names = [
        "nerve",
        "solid",
        "axons",
        "label",
        "start-up",
        "training",
        *operations.NERVES,
        "formats",
    ]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--axons", type=Path, help="real light-sheet planes, to tile to size")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="of the main job")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--no-timing", action="store_true", help="make inputs, and print kept rows")
    args = parser.parse_args()
    os.environ["VOLPROC_QUIET"] = "1"
    folder = args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name in args.parts or [name for name in names if name != "axons" or args.axons]:
        measure = part(name, folder, args.axons, args.peers)
        if not args.no_timing:
            (folder / f"{name}.rows.json").write_text(json.dumps(list(measure())))
    kept = [folder / f"{name}.rows.json" for name in names]
    rows = [row for file in kept if file.exists() for row in json.loads(file.read_text())]
    print_table(rows)
    if args.chart:
        draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()
