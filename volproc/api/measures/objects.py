"""The objects measure: one-to-one matching by any overlap, on the planes that were annotated."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from volproc.api.measures import Request
from volproc.errors import VolprocError
from volproc.grid import spread_indices
from volproc.io.annotation_files import is_annotation, partners
from volproc.io.annotations import check_same_size
from volproc.io.image import Channel, Image
from volproc.io.masks import MAX_SPECK_PX, Marks
from volproc.io.object_sources import Drawn, ObjectSource, draw_alone, draw_on, open_objects
from volproc.io.omezarr import ZarrImage
from volproc.io.planes import count_planes, read_planes, signal_channel
from volproc.io.sources import open_image
from volproc.kernels.matching import ObjectScore
from volproc.ops.compare import Comparison, compare_objects
from volproc.ops.result import Result, Volume

OVERLAY_PLANES = 4


@dataclass(frozen=True)
class Settings:
    planes: Literal["auto", "annotated", "all"] = "auto"
    """Score the planes in which the truth has objects, or all. "auto" takes all if the truth is a
    result, or a volume whose objects go on from plane to plane."""


def evaluate(request: Request[Settings]) -> dict[str, Any]:
    result = _open(request.result, request.name, strict=True)
    truth = _open(request.truth, request.name, strict=False)
    backdrop = _find_backdrop(request, result, truth)
    images = [image for image in (result.image, truth.image, backdrop) if image]
    for other in images[1:]:
        check_same_size(images[0], other)
    shown = signal_channel(backdrop, request.channel) if backdrop and request.overlay else None

    scope = request.settings.planes
    scope = "all" if scope == "auto" and truth.computed else scope
    predicted: Marks | Drawn
    true: Marks | Drawn
    if images:
        shape, channels = images[0].info.shape, backdrop.info.imagej_channels if backdrop else 1
        predicted, true = (
            draw_on(side.files, shape, channels) if side.files else side.marks(find_planes=find)
            for side, find in ((result, False), (truth, scope != "all"))
        )
    else:
        shape, predicted, true = draw_alone(result.files, truth.files)
    notes = _notes_on(predicted) + _notes_on(true)
    total = count_planes(shape)
    if scope == "auto":
        scope = _choose_scope(true, total, notes)
    planes = list(range(total)) if scope == "all" else true.planes
    if not planes:
        raise VolprocError(
            f"{truth.image.name if truth.image else request.truth} has no objects on the image, "
            "so no plane counts as annotated. If it is known to be empty, add --set planes=all."
        )
    if isinstance(predicted, Drawn) and (bare := len(set(true.planes) - set(predicted.planes))):
        notes.append(f"The result has no outline on {bare} of the truth's planes.")

    in_3d = scope == "all" and shape[1] > 1 and not result.files and not truth.files
    comparison = compare_objects(predicted, true, planes, shape[1] if in_3d else 1)
    if comparison.speck_px:
        notes.append(f"Left out {comparison.speck_px} px in specks of up to {MAX_SPECK_PX} px.")
    extent = "3D objects" if in_3d else f"Cross-sections on {len(planes)} of {total} planes"
    lines = [f"{extent}, matched one to one by any overlap.", *_describe(comparison.score), *notes]
    if request.overlay:
        _draw(request.overlay, comparison, planes, shown)
        lines.append(f"Overlay: {request.overlay}")
    return _scores(comparison.score) | {
        "planes": len(planes),
        "dimensions": 3 if in_3d else 2,
        "notes": notes,
        "overlay": request.overlay and str(request.overlay),
        "text": "\n".join(lines),
    }


def _open(source: Any, name: str | None, *, strict: bool) -> ObjectSource:
    if isinstance(source, Result):
        return open_objects(source, source.name)
    if isinstance(source, Volume) and not isinstance(source.image, ZarrImage):
        source = source.image
    return open_objects(source, name, strict=strict)


def _choose_scope(true: Marks | Drawn, total: int, notes: list[str]) -> Literal["annotated", "all"]:
    if isinstance(true, Drawn):
        return "annotated"
    whole = total == 1 or true.continues_in_z()
    if total > 1 and (empty := total - len(true.planes)):
        notes.append(
            f"The truth's {empty} empty planes "
            + (
                "count as background. If nobody annotated them, add --set planes=annotated."
                if whole
                else "were not scored. If they are known to be empty, add --set planes=all."
            )
        )
    return "all" if whole else "annotated"


def _notes_on(objects: Marks | Drawn) -> list[str]:
    if isinstance(objects, Drawn):
        return objects.notes
    if objects.background:
        return [f"In {objects.image.name}, {objects.background:g} is the background."]
    return []


def _find_backdrop(
    request: Request[Settings], result: ObjectSource, truth: ObjectSource
) -> Image | None:
    """Find the annotated image. The overlay shows it, and outlines take their planes from it."""
    if request.image is not None:
        return open_image(request.image)
    if not (request.overlay or result.files or truth.files):
        return None
    sources: list[object] = [side.store.location for side in (result, truth) if side.store]
    for given in (request.truth, request.result):
        if (
            isinstance(given, str | os.PathLike)
            and Path(given).is_file()
            and is_annotation(Path(given))
        ):
            sources += partners(Path(given).absolute())
    for source in sources:
        try:
            image = open_image(source)
            check_same_size(image, result.image or truth.image or image)
        except VolprocError:
            continue  # scores need no image, and a store's source may have been moved
        return image
    return None


def _scores(score: ObjectScore) -> dict[str, Any]:
    return {
        "precision": score.precision,
        "recall": score.recall,
        "sensitivity": score.recall,
        "f1": score.f1,
        "jaccard": score.jaccard,
        "object_jaccard": score.object_jaccard,
        "result_count": score.predicted,
        "truth_count": score.true,
        "true_positives": score.matched,
        "false_positives": score.predicted - score.matched,
        "false_negatives": score.true - score.matched,
    }


def _describe(score: ObjectScore) -> list[str]:
    return [
        f"result {score.predicted}, truth {score.true}: {score.matched} matched, "
        f"{score.predicted - score.matched} extra, {score.true - score.matched} missed",
        f"precision {score.precision:.3f}, sensitivity {score.recall:.3f}, F1 {score.f1:.3f}, "
        f"Jaccard {score.jaccard:.3f} (pixels)",
    ]


def _draw(path: Path, comparison: Comparison, planes: list[int], shown: Channel | None) -> None:
    from volproc.reporting.overlay import save_overlay

    among = comparison.busy_planes or planes
    chosen = [among[index] for index in spread_indices(len(among), OVERLAY_PLANES)]
    save_overlay(
        path,
        len(chosen),
        (
            (
                f"plane {plane}",
                next(read_planes(shown, [plane])) if shown else None,
                comparison.outcomes(plane),
            )
            for plane in chosen
        ),
    )
