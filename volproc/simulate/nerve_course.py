"""The shape of a simulated nerve: a tube round a centre line, and perhaps an eye.

Lengths are in px on all three axes. A point in the tube is (along, across, up) from the line.
"""

import math

import numpy as np

from volproc.simulate.nerve_settings import NerveSettings

RETINA_FROM = 0.8
"""Of the eye's radius."""
_POINTS = 513
_OUTSIDE_BRIGHTNESS = 0.03


class Course:
    def __init__(self, settings: NerveSettings) -> None:
        self.settings = settings
        planes, height, width = settings.shape
        self.plane_px = settings.voxel_size_um[0] / settings.voxel_size_um[1]
        self._yx = _plan_view(settings)
        steps = np.linalg.norm(np.diff(self._yx, axis=0), axis=1)
        self._plan_px = np.concatenate([[0], steps.cumsum()])
        slopes = np.gradient(self._yx, axis=0, edge_order=2)
        self._angles = np.unwrap(np.arctan2(*slopes.T))
        rise_px = settings.rise_planes * self.plane_px
        self._tilt = math.atan2(rise_px, self._plan_px[-1])
        self._start_z = (planes - 1) / 2 * self.plane_px - rise_px / 2
        self.length_px = math.hypot(rise_px, self._plan_px[-1])
        room_px = max(0.48 * planes * self.plane_px - abs(rise_px) / 2, self.plane_px)
        area = settings.fill * planes * self.plane_px * height * width / self.length_px / math.pi
        self.radius_px = settings.radius_px or max(math.sqrt(area), area / room_px)
        self.depth_radius_px = min(self.radius_px, room_px)
        behind = np.array([-0.95 * settings.eye_radius_px])
        self.eye_px = self.place(behind, np.zeros(1), np.zeros(1))[0]

    @property
    def volume_px3(self) -> float:
        return math.pi * self.radius_px * self.depth_radius_px * self.length_px

    def place(self, along: np.ndarray, across: np.ndarray, up: np.ndarray) -> np.ndarray:
        """Give the (n, 3) positions (z, y, x) of points in the tube."""
        sin, cos = math.sin(self._tilt), math.cos(self._tilt)
        plan = along * cos - up * sin
        beyond = plan - plan.clip(0, self._plan_px[-1])
        y, x = (np.interp(plan, self._plan_px, axis) for axis in self._yx.T)
        angle = self.angle(plan)
        y += across * np.cos(angle) + beyond * np.sin(angle)
        x += beyond * np.cos(angle) - across * np.sin(angle)
        return np.column_stack([self._start_z + along * sin + up * cos, y, x])

    def angle(self, plan: np.ndarray) -> np.ndarray:
        """The direction of the fibres in the plane."""
        return np.interp(plan, self._plan_px, self._angles)

    def project(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the distances along and across the centre line, as seen from above."""
        from scipy.spatial import cKDTree

        points = np.stack(np.broadcast_arrays(y, x), axis=-1)
        plan = self._plan_px[cKDTree(self._yx).query(points)[1]]
        for _ in range(2):
            inside = plan.clip(0, self._plan_px[-1])
            dy = y - np.interp(inside, self._plan_px, self._yx[:, 0])
            dx = x - np.interp(inside, self._plan_px, self._yx[:, 1])
            angle = self.angle(inside)
            plan = inside + dx * np.cos(angle) + dy * np.sin(angle)
        return plan, dy * np.cos(angle) - dx * np.sin(angle)

    def lift(self, plan: np.ndarray, z: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the distances along and above the centre line."""
        sin, cos, height = math.sin(self._tilt), math.cos(self._tilt), z - self._start_z
        return plan * cos + height * sin, height * cos - plan * sin

    def brightness(
        self,
        z: float | np.ndarray,
        y: np.ndarray,
        x: np.ndarray,
        plan: np.ndarray,
        across: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give the smooth brightness at points that were projected, and how far each is tissue."""
        settings = self.settings
        along, up = self.lift(plan, z)
        side, top = across / self.radius_px, up / self.depth_radius_px
        radial = np.hypot(side, top)
        if settings.solid:
            radial, tissue = np.abs(np.sin(radial * np.pi / 2)), np.ones_like(radial)
        else:
            slope = np.hypot(side / self.radius_px, top / self.depth_radius_px) + 1e-9
            depth_px = (1 - radial) * np.maximum(radial, 0.1) / slope
            if settings.margin_px or settings.eye_radius_px:
                depth_px = np.minimum(depth_px, along)
            if settings.margin_px:
                depth_px = np.minimum(depth_px, self.length_px - along)
            tissue = _edge(depth_px)
        core = settings.core_brightness
        level = core + (1 - core) * np.minimum(radial, 1) ** 3.5
        if settings.eye_radius_px:
            eye_z, eye_y, eye_x = self.eye_px
            out_px = np.sqrt((z - eye_z) ** 2 + (y - eye_y) ** 2 + (x - eye_x) ** 2)
            eye = _edge(settings.eye_radius_px - out_px)
            retina = _edge(out_px - RETINA_FROM * settings.eye_radius_px)
            level += eye * (0.12 + 0.78 * retina - level)
            tissue = np.maximum(tissue, eye)
        return _OUTSIDE_BRIGHTNESS + tissue * (level - _OUTSIDE_BRIGHTNESS), tissue


def _edge(depth_px: np.ndarray) -> np.ndarray:
    return np.clip(0.5 + depth_px / 8, 0, 1)


def _plan_view(settings: NerveSettings) -> np.ndarray:
    """The centre line as (y, x) points."""
    _, height, width = settings.shape
    share = np.linspace(0, 1, _POINTS)
    if settings.course == "half-circle":
        side_px = settings.margin_px + max(settings.radius_px or width / 10, settings.eye_radius_px)
        foot = height - 0.5 - settings.margin_px - 2 * settings.eye_radius_px
        radius = min(width / 2, foot) - side_px
        turn = np.pi * share
        return np.column_stack([foot - radius * np.sin(turn), width / 2 - radius * np.cos(turn)])
    first = settings.margin_px + 2 * settings.eye_radius_px - 0.5
    span = width - 0.5 - settings.margin_px - first
    bend = {
        "straight": 0 * share,
        "curved": 0.16 * (0.5 - np.sin(np.pi * share)),
        "s": 0.17 * np.sin(2 * np.pi * share),
    }[settings.course]
    return np.column_stack(
        [(height - 1) / 2 + bend * min(height, 0.7 * span), first + span * share]
    )
