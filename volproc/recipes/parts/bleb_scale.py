"""The grid on which a blebs model sees a volume."""

from collections.abc import Sequence

from volproc.errors import VolprocError
from volproc.grid import Shape
from volproc.io.image import Image
from volproc.models.file import Model
from volproc.recipes.parts.bleb_rules import voxels_per_trained_voxel

_MAX_RESAMPLING = 8


def network_plane(image: Image, model: Model, scale: Sequence[float] | None = None) -> Shape:
    """The size of the image's planes at the pixel size that the model was trained at."""
    scale = scale or voxels_per_trained_voxel(image.info.voxel_size_um, model.card.voxel_size_um)
    if max(*scale[1:], 1 / min(scale[1:])) > _MAX_RESAMPLING:
        raise VolprocError(
            f"{image.name} has pixels of {image.info.voxel_size_um[2]:g} µm, and {model.name} was "
            f"trained at {model.card.voxel_size_um[2]:g} µm: too far apart to resample. Correct "
            "the size with --voxel-size, or give `volproc run` the option --set resample=false."
        )
    return tuple(max(round(n / s), 1) for n, s in zip(image.info.shape[2:], scale[1:], strict=True))
