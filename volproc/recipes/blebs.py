"""Counts axonal swellings: BlebNet, then the rules (Drake et al. 2022)."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated

from msgspec import Meta

from volproc.engine.job import Job
from volproc.grid import Box, Shape
from volproc.io.fingerprint import digest
from volproc.io.image import Channel, Image
from volproc.io.regions import Regions
from volproc.ops.bleb_mask import mask_grid, predict_blebs
from volproc.ops.foreground import Foreground, Opened
from volproc.ops.label import label_objects
from volproc.ops.resample import OnGrid, Resampled, rescaled_box
from volproc.ops.result import Result
from volproc.recipes.parts.bleb_rules import RuleParameters, resolve_rules, voxels_per_trained_voxel
from volproc.recipes.parts.bleb_scale import network_plane
from volproc.recipes.parts.needs import Step, label_step
from volproc.recipes.parts.request import Order, Request

RESULT_NAME = "blebs"
NEEDS_MODEL = True


@dataclass(frozen=True)
class Parameters(RuleParameters):
    threshold: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The probability above which a pixel is a bleb. By default, the model's own."""
    resample: bool = True
    """Match the voxel size that the model was trained at, if the volume's is clearly another."""


def run(request: Request) -> Result:
    given: Parameters = request.order.parameters
    model, regions, image = request.order.model, request.regions, request.target.image
    assert model is not None
    scale: tuple[float, ...] = (1.0, 1.0, 1.0)
    if given.resample:
        scale = voxels_per_trained_voxel(image.info.voxel_size_um, model.card.voxel_size_um)
    rules = resolve_rules(given, image, scale=scale)
    threshold = given.threshold or model.card.threshold
    shape = image.info.shape
    plane = network_plane(image, model, scale)

    def work(job: Job, channel: Channel, fingerprint: str) -> None:
        seen = channel if plane == shape[2:] else Channel(Resampled(channel, plane))
        needed = partial(_touches, regions, seen.shape, shape) if regions else None
        fingerprint = digest(fingerprint, plane, regions and regions.fingerprint())
        mask: Foreground
        mask, fingerprint, about = predict_blebs(job, seen, fingerprint, model, threshold, needed)
        mask = Opened(mask) if given.opening else mask
        label_objects(
            job,
            mask if seen is channel else OnGrid(mask, shape),
            digest(fingerprint, given.opening),
            channel,
            rules=rules,
            regions=regions,
            summary={"starter": model.card.starter, "resampled": seen is not channel, **about},
        )

    used = {"threshold": threshold, "opening": given.opening, "network_plane_px": plane}
    return request.make(work, parameters=asdict(rules) | used)


def steps(order: Order, image: Image) -> list[Step]:
    assert order.model is not None
    grid = mask_grid(image, order.model, order.compute)
    return [Step("predict", grid, 2 * image.info.dtype.itemsize + 1), label_step(order, image)]


def _touches(regions: Regions, seen_shape: Shape, shape: Shape, box: Box) -> bool:
    return regions.touches(rescaled_box(box, seen_shape, shape))
