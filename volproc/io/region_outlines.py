"""ImageJ outlines as the regions of a volume."""

from pathlib import Path

import numpy as np

from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.fingerprint import digest
from volproc.io.image import Image
from volproc.io.region_layers import Layer, Positions, bounds_of, positions_in
from volproc.io.rois import read_areas
from volproc.kernels.outlines import fill_rings, ring_bounds


class OutlineLayer(Layer):
    """Each plane has the outlines of the nearest plane that has any, and those of no plane."""

    def __init__(self, path: Path, image: Image) -> None:
        self._depth = image.info.shape[1]
        areas = read_areas(path, self._depth, image.info.imagej_channels)
        if not areas:
            raise VolprocError(
                f"{path} has no outline that encloses an area. Draw one in ImageJ with the "
                "polygon, freehand, oval or rectangle selection."
            )
        self.names = [name for name, _, _ in areas]
        self._areas = [(plane, rings, ring_bounds(rings)) for _, plane, rings in areas]
        self._planes = np.unique([plane for _, plane, _ in areas if plane is not None] or [0])
        self._covers: dict[tuple[int, Box], tuple[bool, bool]] = {}
        self.fingerprint = digest(areas)

    def _nearest(self, planes: np.ndarray) -> np.ndarray:
        return self._planes[np.searchsorted((self._planes[1:] + self._planes[:-1]) / 2, planes)]

    def source_indices(self, positions: Positions) -> Positions:
        t, z, y, x = positions
        if self._depth == 1:
            return [self._nearest(t), z, y, x]
        return [np.zeros_like(t), self._nearest(z), y, x]

    def _planes_at(self, positions: Positions) -> np.ndarray:
        t, z, _, _ = self.source_indices(positions)
        return t[:, None] + z

    def _draw(self, plane: int, box: Box) -> np.ndarray:
        labels = np.zeros(box.shape, np.min_scalar_type(len(self._areas)))
        for label, (own_plane, rings, bounds) in enumerate(self._areas, start=1):
            if own_plane in (None, plane) and (part := bounds & box).size:
                labels[part.slices_in(box)][fill_rings(rings, part)] = label
        return labels

    def sample(self, positions: Positions) -> np.ndarray:
        box, planes = bounds_of(positions[2:]), self._planes_at(positions)
        picks = np.ix_(*(p - p[0] for p in positions[2:]))
        distinct = np.unique(planes)
        drawn = np.stack([self._draw(plane, box)[picks] for plane in distinct])
        return drawn[np.searchsorted(distinct, planes)]

    def touches(self, box: Box, *, outside: bool) -> bool:
        area = Box(box.start[2:], box.stop[2:])
        for plane in np.unique(self._planes_at(positions_in(box))).tolist():
            if (plane, area) not in self._covers:
                labels = self._draw(plane, area)
                self._covers[plane, area] = bool(labels.any()), not labels.all()
            if self._covers[plane, area][outside]:
                return True
        return False
