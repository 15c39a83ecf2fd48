"""Scores a best-focus result against annotations, with the MIMO paper's matching."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from volproc.api.measures import Request
from volproc.errors import VolprocError
from volproc.grid import Shape
from volproc.io.annotation_files import is_outlines
from volproc.io.findings import Finding, read_findings
from volproc.io.neuron_truth import TruthFinder, read_neurons
from volproc.io.omezarr import is_zarr
from volproc.io.sources import open_image
from volproc.io.stacks import stack_shape
from volproc.io.store import Store
from volproc.kernels.matching import ObjectScore
from volproc.kernels.neuron_scores import (
    MATCH_DISTANCE_PX,
    paper_scores,
    score_neurons,
    score_table,
)
from volproc.kernels.neurons import Neuron
from volproc.ops.estimates import Counting
from volproc.ops.result import Result


@dataclass(frozen=True)
class Settings:
    distance_px: Annotated[float, Meta(ge=0, le=10_000)] = MATCH_DISTANCE_PX
    in_frame: bool = False
    """Score only the neurons that the frame counts, for annotations that hold no others."""
    frame_px: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    """By default, the frame that the result was counted with."""
    first_slice: Annotated[int, Meta(ge=0, le=1)] = 0


@dataclass(frozen=True)
class _Pair:
    animal: str
    shape: Shape
    predicted: list[Neuron]
    true: list[Neuron]


def evaluate(request: Request[Settings]) -> dict[str, Any]:
    if request.overlay:
        raise VolprocError("best-focus draws no overlay. `volproc report` shows its outlines.")
    settings, result, notes = request.settings, _open_result(request), []
    frame_px = settings.frame_px
    if result is None:
        pairs = [_pair_of_images(request.result, request.truth)]
    else:
        findings = read_findings(result.store, result.name)
        record = result.record
        counting = record["provenance"].get("counting") or record["identity"]["parameters"]
        frame_px = frame_px or counting["frame_px"]
        if result.summary.get("study"):
            pairs = list(_pairs_of_study(findings, request.truth, settings))
            if len(pairs) < len(findings):
                notes.append(f"Left out {len(findings) - len(pairs)} failed or unannotated stacks.")
        else:
            shape = findings[0].shape
            pairs = [_Pair("", shape, findings[0].neurons(), read_neurons(request.truth, shape))]
        card = record["provenance"]["model"]["card"]
        if seen := set(card["training"].get("stacks", ())) & {f.name for f in findings}:
            notes.append(
                f"The model was trained on stacks with the names of {len(seen)} of these. If they "
                "are the same stacks, these scores are too high."
            )

    by_animal: dict[str, ObjectScore] = {}
    for pair in pairs:
        sides = [pair.predicted, pair.true]
        if settings.in_frame:
            frame = Counting(frame_px).frame(pair.shape)
            sides = [[neuron for neuron in side if frame.counts(neuron.outline)] for side in sides]
        score = score_neurons(sides[0], sides[1], settings.distance_px)
        by_animal[pair.animal] = by_animal.get(pair.animal, ObjectScore()) + score
    total = sum(by_animal.values(), ObjectScore())
    table, text = score_table(by_animal)
    return {
        **paper_scores(total),
        "matched": total.matched,
        "predicted": total.predicted,
        "true": total.true,
        "stacks": len(pairs),
        **table,
        "notes": notes,
        "text": "\n".join([text, *notes]),
    }


def _open_result(request: Request[Settings]) -> Result | None:
    """None for a label stack or outlines, which any tool or person may have made."""
    if isinstance(request.result, Result):
        return request.result
    if isinstance(request.result, str | os.PathLike) and is_zarr(request.result):
        store = Store.open(request.result)
        if store.begun():
            return Result(store, store.choose(request.name))
    return None


def _pair_of_images(result: Any, truth: Any) -> _Pair:
    for side in (result, truth):
        if not (isinstance(side, str | Path) and is_outlines(Path(side))):
            shape = stack_shape(open_image(side))
            return _Pair("", shape, read_neurons(result, shape), read_neurons(truth, shape))
    raise VolprocError("Outlines do not say how large their stack is. Give one side as labels.")


def _pairs_of_study(findings: list[Finding], truth: Any, settings: Settings) -> Iterator[_Pair]:
    root, finder, found = Path(truth).resolve(), TruthFinder(settings.first_slice), False
    if not root.exists():
        raise VolprocError(f"There is nothing at {truth}. Check the path.")
    for finding in findings:
        if finding.problem:
            continue
        if root.suffix.lower() == ".json":
            read = finder.in_manual(root, finding)
        else:
            read = finder.find(finding, root)
        if read:
            found = True
            yield _Pair(finding.animal, finding.shape, finding.neurons(), read(finding.shape))
    if not found:
        raise VolprocError(
            f"{truth} annotates no stack of the study. Give a folder laid out like the one that "
            f"was counted, with files such as {findings[0].name}_truth.tif."
        )
