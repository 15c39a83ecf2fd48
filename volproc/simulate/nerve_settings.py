"""Everything that can be set about a simulated nerve."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class NerveSettings:
    """Sizes in px are in the plane. Brightness is relative to the nerve's rim."""

    shape: tuple[int, int, int] = (48, 512, 768)
    voxel_size_um: tuple[float, float, float] = (2.0, 1.0, 1.0)
    """Pixels are square."""
    seed: int = 0

    course: Literal["curved", "straight", "s", "half-circle"] = "curved"
    rise_planes: float = 0.0
    """How far the nerve climbs in z from its start to its end."""
    margin_px: float = 0.0
    """The empty space beyond each end. At 0 the nerve runs out of the volume."""
    fill: float = 0.3
    """The share of the volume that the nerve fills, unless `radius_px` is given."""
    radius_px: float | None = None
    """The nerve is round in micrometres if that fits in the planes, and otherwise flattened."""
    solid: bool = False
    """Tissue everywhere, with the fibres along the course and no surface."""
    eye_radius_px: float = 0.0
    """An eye at the start: a bright retina, with blebs of its own, round a dark inside."""

    blebs_per_mvox: float = 5.0
    """Per million voxels of tissue. At 5 blebs fill about 0.5% of it, and 40 is crowded."""
    density_ends: tuple[float, float] = (1.0, 1.0)
    """Factors on the density at the start and the end, with a straight line between."""
    bleb_diameter_px: tuple[float, float] = (6.0, 30.0)
    """Across the fibres, at half the peak brightness. Small ones are the most common."""
    bleb_elongation: tuple[float, float] = (1.0, 1.9)
    bleb_contrast: tuple[float, float] = (0.9, 4.0)
    """The peak that a bleb adds, over the tissue's brightness there. (0.6, 1.2) is dim."""
    decoys: float = 1.0
    """A factor on the number of drifting axon segments, bright fibres, thin spots and speckles."""
    lumps_per_mvox: float = 0.3
    """Bright, ragged masses that are larger than any bleb."""

    core_brightness: float = 0.22
    fibre_contrast: float = 0.22
    fibre_width_px: float = 2.5
    blur_px: float = 0.8
    rim_photons: float = 80.0
    stripes: float = 0.1
    """The share of the light that the deepest shadows take."""
    bias: float = 0.3
    """The logarithm of the ratio of the illumination at opposite corners."""
    bits: Literal[8, 12, 16] = 16
