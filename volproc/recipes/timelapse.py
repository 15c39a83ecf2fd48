"""Finds the cells in every frame of a sequence: the MIMO U-Net (Dave et al. 2023)."""

from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from msgspec import Meta

from volproc.engine.job import Job
from volproc.io.image import Channel, Image
from volproc.io.settings import build_parameters
from volproc.kernels.cells import MIN_AREA_RATIO, CellLimits, CellSizes
from volproc.models.file import Model
from volproc.ops.cells import label_cells
from volproc.ops.result import Result
from volproc.ops.windows import Windows, predict_cells
from volproc.recipes.parts.needs import WINDOW_BYTES, Step, label_step
from volproc.recipes.parts.request import Order, Request

RESULT_NAME = "cells"
NEEDS_MODEL = True


@dataclass(frozen=True)
class Parameters:
    along: Literal["auto", "t", "z"] = "auto"
    """The axis of the windows. "auto" is time if the image has several times, and otherwise z."""
    stride: Annotated[int, Meta(ge=1)] | None = None
    """Frames from one window to the next. By default the whole window; the paper's is 1."""
    threshold: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The probability above which a pixel is in a cell. By default, the model's own."""
    min_area_ratio: Annotated[float, Meta(ge=0, le=1e6)] = MIN_AREA_RATIO
    """Drop blobs under this many times the smallest training cell."""
    split_area_ratio: Annotated[float, Meta(gt=0, le=1e6)] | None = 2.0
    """Split blobs that have no core, if they are over this many times the mean training cell."""
    min_area_px: Annotated[int, Meta(ge=1, le=2**62)] | None = None
    split_area_px: Annotated[int, Meta(ge=1, le=2**62)] | None = None
    """The same two limits in pixels, which take the place of the ratios."""


def resolve(given: Parameters, model: Model, image: Image) -> tuple[Windows, CellLimits]:
    """Fill in what is left to the model and the image, and check that they fit."""
    along_z = given.along == "z" or (given.along == "auto" and image.info.shape[0] == 1)
    threshold = given.threshold or model.card.threshold
    stride = Windows(model, along_z, given.stride).finder().network.stride
    sizes = build_parameters(CellSizes, model.card.postprocessing)
    measured = sizes.limits(given.min_area_ratio, given.split_area_ratio)
    return Windows(model, int(along_z), stride, threshold), CellLimits(
        given.min_area_px or measured.min_area_px, given.split_area_px or measured.split_area_px
    )


def run(request: Request) -> Result:
    model, image = request.order.model, request.target.image
    assert model is not None
    windows, limits = resolve(request.order.parameters, model, image)
    notes = [*filter(None, [model.scale_note(image.name, image.info.voxel_size_um[2])])]

    def work(job: Job, channel: Channel, fingerprint: str) -> None:
        mask, fingerprint = predict_cells(job, channel, fingerprint, windows)
        label_cells(job, mask, fingerprint, channel, limits, request.regions, {"notes": notes})

    used = {"along": "tz"[windows.axis], "stride": windows.stride, "threshold": windows.threshold}
    return request.make(work, parameters=used | asdict(limits))


def steps(order: Order, image: Image) -> list[Step]:
    assert order.model is not None
    grid = resolve(order.parameters, order.model, image)[0].grid(image.info.shape, order.compute)
    predict = Step("predict", grid, image.info.dtype.itemsize + 2, WINDOW_BYTES)
    return [predict, label_step(order, image)]
