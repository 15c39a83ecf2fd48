"""Counts neurons in brightfield z-stacks, each in its plane of best focus (Dave et al.)."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import starmap
from typing import Annotated, Any

from msgspec import Meta

from volproc.engine.claim import needs_work, open_job
from volproc.engine.engine import Engine
from volproc.engine.job import Job
from volproc.engine.stage import Outcome
from volproc.errors import VolprocError
from volproc.grid import BlockGrid, Box, Shape
from volproc.io.collection import Member
from volproc.io.design import Design, Plan, plan_study
from volproc.io.findings import Finding, decode_findings, findings_file
from volproc.io.fingerprint import digest
from volproc.io.image import Channel, Image
from volproc.io.location import Location, Place
from volproc.io.settings import build_parameters, part_of
from volproc.io.stacks import Stack, place_stacks, stack_channels, stack_shape
from volproc.io.store import Store
from volproc.io.zarr_array import NewArray
from volproc.kernels.neurons import Limits, Neuron, paint_labels
from volproc.models.neuron_card import check_stack, model_limits
from volproc.ops.estimates import CountedStack, Counting, Record, count_stacks, estimate_animals
from volproc.ops.label import label_grid, write_label_image
from volproc.ops.neuron_search import Search, search_stack, search_stacks
from volproc.ops.neuron_tables import neuron_columns, record_columns, stack_record, write_tables
from volproc.ops.result import Result
from volproc.ops.target import Reading
from volproc.recipes.parts.needs import WINDOW_BYTES, Step
from volproc.recipes.parts.request import Order, Request

RESULT_NAME = "neurons"
NEEDS_MODEL = True
TRIAL = "whole"
_Area = Annotated[int, Meta(ge=1, le=10**9)]
_Share = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class Parameters(Design, Counting):
    """The threshold and the limits that are left as None are the model's own."""

    threshold: Annotated[float, Meta(gt=0, lt=1)] | None = None
    min_area_px: _Area | None = None
    min_edge_area_px: _Area | None = None
    max_area_px: _Area | None = None
    min_merge_overlap: _Share | None = None
    min_circle_fill: _Share | None = None
    stride: Annotated[int, Meta(ge=1, le=64)] = 1
    """The planes between the windows of a deep stack."""
    sheet_file: str | None = None
    exclude: str | tuple[str, ...] = ()
    """Stacks, or folders of them, by their paths. A text may hold several, parted by commas."""


def _search(order: Order) -> Search:
    given, model = order.parameters, order.model
    assert model is not None
    stated = {
        key: value for key, value in asdict(part_of(Limits, given)).items() if value is not None
    }
    limits = build_parameters(Limits, asdict(model_limits(model)), stated)
    if given.stride > (window := model.card.architecture.get("planes_in", given.stride)):
        raise VolprocError(f"stride must be at most {window}, the planes in the model's window.")
    return Search(model, limits, given.stride, order.channel, order.compute.device)


def run(request: Request) -> Result:
    """One stack: a label image, and a table that says which neurons the frame counts."""
    given: Parameters = request.order.parameters
    search, image, counting = _search(request.order), request.target.image, part_of(Counting, given)
    if request.regions is not None:
        raise VolprocError("best-focus takes no --region or --mask. Set frame_px instead.")
    shape, channels = stack_shape(image), stack_channels(image, search.channel)
    check_stack(search.model, image.name, shape, len(channels))
    if misfit := counting.misfit(shape):
        raise VolprocError(f"{image.name} {misfit}")
    design = Design(pixel_size_um=given.pixel_size_um)

    def work(job: Job, channel: Channel, fingerprint: str) -> None:
        fingerprint = digest(fingerprint, search.model.sha256, used)
        finding = search_stack(job, channel.image, search, fingerprint)
        (stack,) = count_stacks([finding], Plan({finding.name: design}, set(), []), counting)
        tables = {
            job.name: neuron_columns([stack], placed=False),
            f"{job.name}_stacks": record_columns([stack_record(stack)]),
        }
        write_tables(job, tables, labelled=True)
        grid = label_grid(channel.image, job.compute)
        paint = partial(_PaintNeurons, stack.neurons)
        write_label_image(job, channel.image, grid, len(stack.neurons), paint, fingerprint)
        found, counted, notes = (
            len(stack.neurons),
            sum(stack.counted),
            _scale_notes([stack], search),
        )
        text = f"{found:,} neurons in {job.store.location}, of which the frame counts {counted:,}."
        summary = {"count": found, "counted": counted, "notes": notes}
        job.finish(summary | {"text": "\n".join([text, *notes])}, labels=True, tables=list(tables))

    used = asdict(search.limits) | asdict(counting)
    used |= {"stride": search.stride, "channels": channels, "pixel_size_um": given.pixel_size_um}
    return request.make(work, channel=channels[0], parameters=used)


def steps(order: Order, image: Image) -> list[Step]:
    whole = BlockGrid(image.info.shape, image.info.shape)
    return [Step("findings", whole, 8 * image.info.channels, WINDOW_BYTES)]


@dataclass(frozen=True)
class _PaintNeurons:
    neurons: Sequence[Neuron]
    array: NewArray

    def __call__(self, box: Box) -> Outcome:
        # Planes run along t or along z, and the other has one entry.
        planes = Box(
            (box.start[0] + box.start[1], *box.start[2:]),
            (box.stop[0] + box.stop[1] - 1, *box.stop[2:]),
        )
        labels = paint_labels(self.neurons, planes.shape, planes.start).astype(self.array.dtype)
        return Outcome(
            self.array.encode([(box, labels.reshape(box.shape))]) if labels.any() else {}
        )


def run_collection(
    order: Order,
    engine: Engine,
    source: Place,
    members: list[Member],
    output: Place | None,
    reading: Reading,
) -> Result:
    """A study: one store of tables for the whole tree, with an estimate for each animal."""
    given: Parameters = order.parameters
    if output is None:
        raise VolprocError(f"{source} holds {len(members)} stacks. Name the study with -o STUDY.")
    root, store, search = Location.of(source), Store.for_output(output, 3), _search(order)
    stacks, counting = place_stacks(members, root.name), part_of(Counting, given)
    before = decode_findings(findings_file(store, order.name).read()) or []
    sites = {site.name: site for site in (*([] if order.compute.overwrite else before), *stacks)}
    exclude = given.exclude.split(",") if isinstance(given.exclude, str) else given.exclude
    plan_for = partial(
        plan_study, common=part_of(Design, given), sheet_file=given.sheet_file, exclude=exclude
    )
    plan = plan_for(list(sites.values()))  # a bad sheet is refused before any work
    _check_frame(stacks, reading, counting)
    # The design and the frame are not in here: changing them repeats no inference.
    identity = {
        "recipe": order.recipe,
        "model": search.model.sha256,
        "parameters": asdict(search.limits) | {"stride": search.stride},
        "channel": order.channel,
        "reading": reading,
    }
    provenance = {
        "source": str(root),
        "model": {"name": search.model.name, "card": search.model.card},
        "counting": counting,
        "sheet_file": given.sheet_file,
    }
    needs_work(store, order.name, identity, order.compute.overwrite)  # refuses another model
    if not order.compute.overwrite:
        _refuse_other_figures(Result(store, order.name), before, plan, counting)
    with open_job(engine, order.compute, store, order.name, identity, provenance) as job:
        findings, computed = search_stacks(job, stacks, search, reading, digest(identity))
        plan = plan_for(findings)
        counted = count_stacks(findings, plan, counting)
        animals, sections = estimate_animals(counted, counting.smoothness)
        tables = {
            order.name: neuron_columns(counted, placed=True),
            f"{order.name}_stacks": record_columns([stack_record(stack) for stack in counted]),
            f"{order.name}_sections": record_columns(sections),
            f"{order.name}_animals": record_columns(animals),
        }
        write_tables(job, tables, labelled=False)
        notes = plan.notes + _scale_notes(counted, search)
        job.finish(_summary(counted, animals, computed, notes), tables=list(tables))
    return Result(store, order.name)


def _refuse_other_figures(
    study: Result, findings: Sequence[Finding], plan: Plan, counting: Counting
) -> None:
    """Settings may fill in what a finished study lacks, but not change or drop what it gave."""
    if not findings or study.name not in study.store.finished():
        return
    animals, _ = estimate_animals(count_stacks(findings, plan, counting), counting.smoothness)
    for old, new in zip(study.summary["animals"], animals, strict=False):
        # Mending or excluding a failed stack is meant to change its animal's figures.
        for figure in () if old["failed"] else ("counted", "estimate", "ce"):
            if old[figure] is not None and not math.isclose(old[figure], new[figure] or 0):
                now = "none" if new[figure] is None else f"{new[figure]:,.6g}"
                raise VolprocError(
                    f"These settings would change a figure in {study.store.location}: "
                    f"{old['animal']}'s {figure!r}, from {old[figure]:,.6g} to {now}. Give the "
                    "same design, frame and exclusions as before, or replace the figures with "
                    "--overwrite, which reads no stack again."
                )


def _check_frame(stacks: Sequence[Stack], reading: Reading, counting: Counting) -> None:
    """Refuse a frame that fits none of a few stacks: then it is wrong, and they are not."""
    shapes: list[Shape] = []
    for stack in stacks[:: max(len(stacks) // 4, 1)]:
        with suppress(VolprocError):
            shapes.append(stack_shape(reading.open(stack.member.source)))
    if shapes and all(map(counting.misfit, shapes)):
        raise VolprocError(f"A stack of this study {counting.misfit(max(shapes))}")


def _scale_notes(stacks: Sequence[CountedStack], search: Search) -> list[str]:
    sizes_um = ((stack.finding.name, (stack.pixel_area_um2 or 0) ** 0.5) for stack in stacks)
    return [*filter(None, starmap(search.model.scale_note, sizes_um))][:1]


def _summary(
    stacks: Sequence[CountedStack], animals: list[Record], computed: int, notes: list[str]
) -> dict[str, Any]:
    found, counted = (sum(animal[key] for animal in animals) for key in ("found", "counted"))
    width = max(len(str(name)) for name in ["Animal", *(animal["animal"] for animal in animals)])
    lines = [
        f"{found:,} neurons in {len(stacks):,} stacks ({computed:,} read now), "
        f"of which the frames count {counted:,}.",
        "",
        f"{'Animal':{width}}  Sections  Stacks  Counted     Estimate     CE",
    ]
    remarks: dict[str, list[str]] = {}
    for animal in animals:
        estimate = "-" if animal["estimate"] is None else f"{animal['estimate']:,.0f}"
        ce = "-" if animal["ce"] is None else f"{animal['ce']:.3f}"
        lines.append(
            f"{animal['animal']:{width}}{animal['sections']:10}{animal['stacks']:8}"
            f"{animal['counted']:9}{estimate:>13}{ce:>7}"
        )
        if animal["excluded"]:
            remark = f"{animal['excluded']} of {animal['stacks']} stacks are excluded."
            remarks.setdefault(remark, []).append(animal["animal"])
        if animal["note"]:
            remarks.setdefault(animal["note"], []).append(animal["animal"])
    said = [f"{', '.join(names)}: {remark}" for remark, names in remarks.items()] + notes
    return {
        "study": True,
        "count": found,
        "counted": counted,
        "stacks": len(stacks),
        "computed": computed,
        "animals": animals,
        "failed": {s.finding.name: s.problem for s in stacks if s.status == "failed"},
        "notes": notes,
        "text": "\n".join(lines + [""] * bool(said) + said),
    }
