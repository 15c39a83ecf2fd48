"""Profiles a nerve from its head: tissue, blebs and each channel's brightness."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, cast

import numpy as np
from msgspec import Meta

from volproc.engine.job import Job
from volproc.engine.stage import Outcome
from volproc.errors import VolprocError
from volproc.io.fingerprint import digest
from volproc.io.image import Channel, Image, ImageInfo
from volproc.io.omezarr import ZarrImage
from volproc.io.settings import part_of
from volproc.io.store import Store
from volproc.io.tables import encode_table, table_files
from volproc.ops import profile_tables as tables
from volproc.ops.nerve import Course, Nerve, find_nerve
from volproc.ops.nerve_intensity import measure_intensities
from volproc.ops.result import Result
from volproc.ops.straighten import straighten, straightened_file
from volproc.recipes.parts.needs import Step, label_step
from volproc.recipes.parts.request import Order, Request

RESULT_NAME = "profile"
TRIAL = "none"  # pieces make no nerve
_MIN_PLANES = 3
_SWOLLEN_RATIO = 2
_LEFT_OUT_SHARE = 0.1
_Level = Annotated[float, Meta(ge=-1e30, le=1e30)]
_ByChannel = _Level | tuple[_Level | None, ...] | dict[str, _Level] | None


@dataclass(frozen=True)
class Parameters(Course):
    bin_um: Annotated[float, Meta(gt=0, le=1e9)] = 50.0
    objects: str | None = None
    """The result to place along the nerve. By default `blebs`, or else the only one."""
    bright_threshold: _ByChannel = None
    """Above the background. One for all channels, a list of one each, or a table by name."""
    background: _ByChannel = None
    """In the same forms. By default it is measured just outside the nerve."""


def run(request: Request) -> Result:
    given: Parameters = request.order.parameters
    image = request.target.image
    _check(image, given)
    thresholds = _by_channel(given.bright_threshold, "bright_threshold", image.info)
    stated = _by_channel(given.background, "background", image.info)
    objects = _find_objects(request.target.store, given.objects)
    counted_by = objects and objects.record["identity"]
    shape_channel = counted_by["channel"] if counted_by else None
    if request.order.channel is not None or image.info.channels == 1:
        shape_channel = image.info.channel_index(request.order.channel)
    course = part_of(Course, given)

    def work(job: Job, channel: Channel, fingerprint: str) -> None:
        stored, regions = cast(ZarrImage, channel.image), request.regions
        area = regions and regions.fingerprint()
        fingerprint = digest(fingerprint, stored.info.voxel_size_um, shape_channel, course, area)
        nerve = find_nerve(job, stored, shape_channel, course, regions, fingerprint)
        backgrounds = np.where(np.isnan(stated), nerve.backgrounds, stated)
        fingerprint = digest(fingerprint, backgrounds)
        pixel_um = straighten(job, stored, nerve, backgrounds, fingerprint)
        profile = _Profile(stored, nerve, given.bin_um, backgrounds, thresholds, objects)
        summary, names = profile.write(job, digest(fingerprint, given, counted_by))
        file = straightened_file(job.store, job.name).relative_to(job.store.location)
        job.finish(
            summary | {"straightened": file, "straightened_pixel_um": pixel_um}, tables=names
        )

    used = asdict(given) | {"objects": objects and objects.name}
    inputs = {"objects": counted_by, "shape_channel": shape_channel}
    return request.make(work, channel=shape_channel or 0, parameters=used, inputs=inputs)


def steps(order: Order, image: Image) -> list[Step]:
    return [Step("profile", label_step(order, image).grid, 3 * image.info.dtype.itemsize)]


def _check(image: Image, given: Parameters) -> None:
    times, *shape = image.info.shape
    if not all(image.info.voxel_size_um):
        raise VolprocError(
            f"nerve-profile needs the voxel size, which {image.name} does not state. "
            "Give it in micrometres with --voxel-size Z Y X."
        )
    if times > 1 or min(shape) < _MIN_PLANES:
        raise VolprocError(
            f"nerve-profile needs one 3D volume, and {image.name} has {times} time point(s) of "
            f"{shape[0]} plane(s). If its frames are planes, give --axes ZYX."
        )
    if given.points is None:
        return
    if given.head is not None:
        raise VolprocError("Set either points or head: the first of the points is the head.")
    if len({len(point) for point in given.points}) > 1:
        raise VolprocError("Give all the points as [z, y, x], or all as [y, x].")
    for index, point in enumerate(given.points):
        if not all(-1 <= at <= size for at, size in zip(point[::-1], shape[::-1], strict=False)):
            raise VolprocError(
                f"The point {list(point)} lies outside {image.name}, whose shape is {shape}. "
                "Give points in voxels, as [z, y, x] or [y, x]."
            )
        if index and point == given.points[index - 1]:
            raise VolprocError(f"The point {list(point)} is given twice in a row. Delete one.")


def _by_channel(value: _ByChannel, name: str, info: ImageInfo) -> np.ndarray:
    """A value for each channel, or NaN."""
    values = np.full(info.channels, np.nan)
    if isinstance(value, dict):
        for channel, level in value.items():
            values[info.channel_index(channel)] = level
    elif isinstance(value, tuple) and len(value) != info.channels:
        raise VolprocError(
            f"{name} has {len(value)} values, and the image has {info.channels} channel(s). "
            "Give one for each, or one for all."
        )
    else:
        values[:] = np.array(value, float)
    return values


def _find_objects(store: Store, name: str | None) -> Result | None:
    results = {one: Result(store, one) for one in store.finished()}
    labelled = [one for one, made in results.items() if one in made.record["tables"]]
    labelled = [one for one in labelled if results[one].record["labels"]]
    if name is not None and store.choose(name) not in labelled:
        raise VolprocError(f"The result {name!r} has no objects. Set objects to one that has.")
    if name is None and "blebs" not in labelled and len(labelled) > 1:
        raise VolprocError(
            f"{store.location} holds {', '.join(labelled)}. Choose the objects to place along "
            "the nerve with --set objects=NAME."
        )
    return results.get(name or ("blebs" if "blebs" in labelled else "".join(labelled)))


@dataclass(frozen=True)
class _Profile:
    image: ZarrImage
    nerve: Nerve
    bin_um: float
    backgrounds: np.ndarray
    thresholds: np.ndarray
    objects: Result | None

    def write(self, job: Job, fingerprint: str) -> tuple[dict[str, Any], list[str]]:
        """Give the summary, and the names of the tables."""
        nerve, titles = self.nerve, tables.channel_titles(self.image.info)
        bins = tables.Bins.of(nerve.line.length_um, self.bin_um)
        found = measure_intensities(
            job,
            self.image,
            nerve,
            bins.index(nerve.along_um),
            len(bins),
            self.backgrounds,
            self.thresholds,
            fingerprint,
        )
        suffixes = ["", tables.HISTOGRAM_SUFFIX, *[tables.OBJECTS_SUFFIX] * bool(self.objects)]
        groups = {suffix: job.store.table(job.name + suffix) for suffix in suffixes}

        def write_tables() -> Outcome:
            start_um, end_um = bins.edges_um[:-1], bins.edges_um[1:]
            profile = {
                "distance_um": (start_um + end_um) / 2,
                "start_um": start_um,
                "end_um": end_um,
            }
            profile["volume_mm3"] = bins.volumes_mm3(nerve)
            files = {}
            if self.objects:
                placed = tables.place_objects(self.objects, nerve, self.image.info)
                profile |= tables.density_columns(self.objects, placed["distance_um"], nerve, bins)
                files = table_files(groups[suffixes[2]], encode_table(placed), self.objects.name)
            profile |= tables.intensity_columns(found, titles, self.thresholds)
            files |= table_files(groups[""], encode_table(profile))
            histogram = encode_table(tables.histogram_columns(found, titles))
            files |= table_files(groups[suffixes[1]], histogram)
            return Outcome(files, self._summary(profile, titles))

        folders = [group.location for group in groups.values()]
        summary = job.run_here("tables", fingerprint, write_tables, folders)
        return summary, [job.name + suffix for suffix in suffixes]

    def _summary(self, profile: tables.Columns, titles: list[str]) -> dict[str, Any]:
        nerve, volume_mm3 = self.nerve, float(profile["volume_mm3"].sum())
        ends = nerve.line.points[[0, -1]] / np.array(self.image.info.voxel_size_um) - 0.5
        levels = zip(titles, self.backgrounds.tolist(), self.thresholds.tolist(), strict=True)
        summary: dict[str, Any] = {
            "length_um": nerve.line.length_um,
            "volume_mm3": volume_mm3,
            "head": nerve.head(),
            "ends": ends.round(1).tolist(),
            "grid_um": nerve.solid.cell_um.tolist(),
            "channels": [
                {"name": name, "background": low, "bright_threshold": None if np.isnan(at) else at}
                for name, low, at in levels
            ],
            "objects": self.objects and self.objects.name,
            "notes": self._notes(),
        }
        text = (
            f"a nerve {nerve.line.length_um:,.0f} µm long, of {volume_mm3:.3g} mm³, "
            f"with its head at the {nerve.head().replace('-', ' ')}."
        )
        if self.objects:
            count, counted_mm3 = int(profile["count"].sum()), profile["counted_volume_mm3"].sum()
            summary |= {
                "count": count,
                "outside_nerve": self.objects.count - count,
                "density_per_mm3": float(count / counted_mm3) if counted_mm3 else None,
                "starter": bool(self.objects.summary.get("starter")),
            }
            text += f" It holds {count:,} of the {self.objects.count:,} in {self.objects.name!r}."
        lines = [text, *summary["notes"]]
        if np.isnan(self.thresholds).all():
            lines.append(
                "For bright fractions, set bright_threshold, or let the report choose one."
            )
        return summary | {"text": "\n".join(lines)}

    def _notes(self) -> list[str]:
        parts = tables.Bins(np.linspace(0, self.nerve.line.length_um, 31))
        areas = parts.volumes_mm3(self.nerve)
        notes = []
        if areas.max() > _SWOLLEN_RATIO * np.median(areas):
            at_um = parts.edges_um[areas.argmax()]
            notes.append(
                f"The tissue is far thicker than elsewhere at {at_um:,.0f} µm. If that is the eye "
                "or the chiasm, leave it out with --region, or set points."
            )
        if self.nerve.left_out_share > _LEFT_OUT_SHARE:
            notes.append(
                f"{self.nerve.left_out_share:.0%} of the tissue is not joined to this nerve, and "
                "was left out. If it belongs, set points that pass through it."
            )
        return notes
