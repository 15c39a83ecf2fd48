"""The bleb rules, in voxels or in micrometres."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from volproc.errors import VolprocError
from volproc.io.image import Image, VoxelSize
from volproc.kernels.objects import Rules
from volproc.models.file import is_other_scale

PAPER_RULES = Rules(min_planes=5, min_voxels=100, max_drift_px=15.0)

Count = Annotated[int, Meta(ge=0, le=10**15)]
Length = Annotated[float, Meta(ge=0, le=1e15)]


@dataclass(frozen=True)
class RuleParameters:
    """A rule that is not set is the paper's, at the size it had on the model's training images."""

    opening: bool = True
    """Open each plane with the 3×3 cross first."""
    min_planes: Count | None = None
    """The paper's is 5."""
    min_voxels: Count | None = None
    """The paper's is 100."""
    max_drift_px: Length | None = None
    """How far the centroid may move from one plane to the next. The paper's is 15."""
    drift: Literal["max", "mean"] = "max"
    """Whether the limit is on the largest step or on the mean."""
    min_depth_um: Length | None = None
    """In place of min_planes."""
    min_volume_um3: Length | None = None
    """In place of min_voxels."""
    max_drift_um: Length | None = None
    """In place of max_drift_px."""


def voxels_per_trained_voxel(size_um: VoxelSize, trained_um: VoxelSize) -> tuple[float, ...]:
    """On (z, y, x). It is 1 where either size is unknown, or the two are about the same."""
    ratios = [
        old / new if old and new else 1.0 for new, old in zip(size_um, trained_um, strict=True)
    ]
    z, y, x = map(is_other_scale, ratios)
    return tuple(
        r if differs else 1.0 for r, differs in zip(ratios, (z, y or x, y or x), strict=True)
    )


def resolve_rules(
    given: RuleParameters,
    image: Image,
    defaults: Rules = PAPER_RULES,
    scale: tuple[float, ...] = (1.0, 1.0, 1.0),
) -> Rules:
    """The rules in the image's own voxels. `scale` is from `voxels_per_trained_voxel`."""
    z_um, y_um, x_um = image.info.voxel_size_um

    def stated(name: str, name_um: str, *sizes_um: float | None) -> float | None:
        in_voxels, physical = getattr(given, name), getattr(given, name_um)
        if physical is None:
            return in_voxels
        if in_voxels is not None:
            raise VolprocError(f"Set either {name} or {name_um}, not both.")
        if None in sizes_um:
            raise VolprocError(
                f"{name_um} needs the voxel size, which {image.name} does not state. "
                "Give it with --voxel-size Z Y X."
            )
        return round(physical / math.prod(size or 1.0 for size in sizes_um), 6)

    planes = stated("min_planes", "min_depth_um", z_um)
    voxels = stated("min_voxels", "min_volume_um3", z_um, y_um, x_um)
    drift_px = stated("max_drift_px", "max_drift_um", x_um)
    if drift_px is None and defaults.max_drift_px is not None:
        drift_px = defaults.max_drift_px * scale[2]
    rules = Rules(
        round(defaults.min_planes * scale[0]) if planes is None else math.ceil(planes),
        round(defaults.min_voxels * math.prod(scale)) if voxels is None else math.ceil(voxels),
        drift_px,
        given.drift,
    )
    if (depth := image.info.shape[1]) < rules.min_planes:
        raise VolprocError(
            f"{image.name} has {depth} plane{'s' * (depth > 1)}, and an object must span "
            f"{rules.min_planes}, so none could be counted. Lower the rule with "
            f"--set min_planes={depth}, and min_voxels with it."
        )
    return rules
