"""The ctc measure: the Cell Tracking Challenge's SEG and DET, whichever the truth allows."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from volproc.api.measures import Request
from volproc.errors import VolprocError
from volproc.io.ctc import (
    LabelFrames,
    LabelStack,
    Truth,
    label_files,
    numbered_files,
    truth_beside,
    truth_in,
)
from volproc.io.object_sources import open_objects
from volproc.kernels.ctc import CtcScore, score_frame


@dataclass(frozen=True)
class Settings:
    border_px: Annotated[int, Meta(ge=0)] = 0
    """Leave out objects that lie wholly within this distance of the edge."""
    skip_empty_frames: bool = False
    """Take frames in which the truth has no object as not annotated."""


def evaluate(request: Request[Settings]) -> dict[str, Any]:
    if request.overlay:
        raise VolprocError("The ctc measure draws no overlay. Use --measure objects for one.")
    folder = _as_folder(request.result)
    result = (folder and label_files(folder, "mask")) or _open_stack(request.result, request.name)
    truth = _open_truth(request.truth)
    sides = {frames for frames in (truth.outlines, truth.markers) if frames}
    for frames in sides:
        _check_frames(result, frames)
    scores = {frames: _score(result, frames, request.settings) for frames in sides}
    outlined, marked = (
        scores[frames] if frames else CtcScore() for frames in (truth.outlines, truth.markers)
    )
    seg, det = outlined.seg, marked.det
    if seg is None and det is None:
        raise VolprocError(
            f"The truth in {sides.pop().name} has no object more than {request.settings.border_px} "
            "px from the edge, so there is nothing to score. Check it, and border_px."
        )
    op_csb = None if seg is None or det is None else (seg + det) / 2
    lines = [
        "SEG needs outlines (SEG/man_seg000.tif), and the truth has none."
        if seg is None
        else f"SEG {seg:.6f} over {outlined.references:,} outlines",
        "DET needs markers (TRA/man_track000.tif), and the truth has none."
        if det is None
        else f"DET {det:.6f} over {marked.references:,} markers: {marked.missed} missed, "
        f"{marked.splits} splits needed, {marked.spurious} spurious",
        *([] if op_csb is None else [f"OP_CSB {op_csb:.6f}"]),
    ]
    errors = {"missed": marked.missed, "splits": marked.splits, "spurious": marked.spurious}
    return {
        "seg": seg,
        "det": det,
        "op_csb": op_csb,
        "outlines": outlined.references,
        "markers": marked.references,
        **(dict.fromkeys(errors) if det is None else errors),
        "border_px": request.settings.border_px,
        "text": "\n".join(lines),
    }


def _as_folder(source: Any) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) and Path(source).is_dir() else None


def _open_stack(source: Any, name: str | None) -> LabelFrames:
    folder = _as_folder(source)
    if folder and numbered_files(folder, "t"):
        raise VolprocError(
            f"{source} holds a sequence's frames, not labels. Give a store, or a folder such as "
            f"{folder.name}_RES for the result and {folder.name}_GT for the truth."
        )
    if folder and (outlines := truth_in(folder).outlines):
        return outlines
    objects = open_objects(source, name)
    if objects.image is None:
        raise VolprocError(f"{source} holds ImageJ outlines. Score them with --measure objects.")
    return LabelStack(objects.marks(find_planes=False))


def _open_truth(source: Any) -> Truth:
    folder = _as_folder(source)
    if folder and (truth := truth_in(folder) or truth_beside(folder, "GT")):
        return truth
    whole = (folder and label_files(folder, "mask")) or _open_stack(source, None)
    return Truth(whole, whole)


def _check_frames(result: LabelFrames, truth: LabelFrames) -> None:
    stacks = isinstance(result, LabelStack) and isinstance(truth, LabelStack)
    missing = sorted({frame for frame, _ in truth.keys} - {f for f, z in result.keys if z is None})
    if missing or (stacks and result.keys != truth.keys):
        first = f" Frame {missing[0]} has truth and no result." if missing else ""
        raise VolprocError(
            f"{result.name} has {len(result.keys)} frames, which do not match those of "
            f"{truth.name}.{first} Check that they belong together, and that no file is missing."
        )


def _score(result: LabelFrames, truth: LabelFrames, settings: Settings) -> CtcScore:
    score = CtcScore()
    results = result.read([(frame, None) for frame, _ in truth.keys])
    for (frame, z), found, true in zip(truth.keys, results, truth.read(truth.keys), strict=True):
        found = found if z is None else found[z : z + 1]
        if found.shape != true.shape:
            raise VolprocError(
                f"Frame {frame} has the shape {found.shape} in {result.name}, and {true.shape} in "
                f"{truth.name}. Check that they belong together."
            )
        if not settings.skip_empty_frames or true.any():
            score += score_frame(found, true, settings.border_px)
    return score
