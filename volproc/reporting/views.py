"""Pictures of a result's objects on its image: overviews, close-ups and galleries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from volproc.grid import Box, spread_indices
from volproc.io.image import Channel
from volproc.io.omezarr import ZarrImage
from volproc.ops.region_table import read_footprint
from volproc.ops.result import Result
from volproc.reporting.page import Group, Picture, number
from volproc.reporting.pictures import MAX_SIDE_PX, Contrast, outlines, picture, rectangle
from volproc.reporting.projections import Projection, project, readable_planes

_MAX_OUTLINED = 3000
_NEVER_OUTLINED = 10_000
_CLOSE_UP_PX = 320
_TILE_SIDES_PX = (32, 256)
_MIN_SIDE_VIEW_SHARE = 0.04


class Views:
    """`brief` gives fewer and smaller pictures, for a report on many stores."""

    def __init__(self, result: Result, kept: pd.DataFrame, *, brief: bool) -> None:
        self._image = cast(ZarrImage, result.image.image)
        self._labels = cast(ZarrImage, result.labels.image)
        self._channel = Channel(self._image, result.record["identity"]["channel"])
        self._kept, self._brief = kept, brief
        self._footprint = read_footprint(result.store, result.name)
        self._size_um = self._image.info.voxel_size_um
        self._max_side_px = MAX_SIDE_PX // (2 if brief else 1)

    def overview(self) -> Group:
        times, depth = self._image.info.shape[:2]
        planes = readable_planes(self._image)
        if times > 1:
            frames = [self._from_above(t, planes, 640)[0] for t in spread_indices(times, 6)]
            return Group("Overview", frames, "columns")
        crowded = len(self._kept) > _MAX_OUTLINED and depth > 1
        whole, pixels, ids = self._from_above(0, planes, self._max_side_px, outlined=not crowded)
        pictures = [whole]
        if crowded:
            count = max(depth * _MAX_OUTLINED // len(self._kept), 1)
            first = min(max(int(self._kept["z"].median()) - count // 2, 0), depth - count)
            slab, _, slab_ids = self._from_above(0, range(first, first + count), self._max_side_px)
            pictures += [slab] * (slab_ids is not None)
        elif ids is not None and len(planes) == depth > 1 and not self._brief:
            pictures += self._from_side(pixels, ids)
        return Group("Overview", pictures)

    def _from_above(
        self, t: int, planes: range, max_side_px: int, *, outlined: bool = True
    ) -> tuple[Picture, Projection, Projection | None]:
        times, depth = self._image.info.shape[:2]
        pixels = project(self._image, self._channel.index, t, planes, max_side_px)
        words = [f"Frame {t}."] * (times > 1)
        if len(planes) > 1:
            words.append(f"Maximum projection of planes {planes[0]} to {planes[-1]}.")
        elif depth > 1:
            words.append(f"Plane {planes[0]}.")
        rows = self._kept[self._kept["t"] == t] if "t" in self._kept else self._kept
        rows = rows[rows["z"].round().between(planes[0], planes[-1])]
        marks, ids = [], None
        if outlined and len(rows) <= _NEVER_OUTLINED:
            ids = project(self._labels, 0, t, planes, max_side_px)
            stretch = (ids.factors / pixels.factors)[:0:-1]
            # An object may be too small for this level, or lie behind another.
            unseen = rows[~rows["label"].isin(np.unique(ids.top))]
            spots = (unseen[["x", "y"]].to_numpy() + 0.5) / pixels.factors[:0:-1]
            boxes = "".join(rectangle(*(spot - 0.5), *(spot + 0.5)) for spot in spots.round(1))
            marks.append(("kept", outlines(ids.top, stretch) + boxes))
            words.append("Kept objects are outlined in green.")
        else:
            words.append("There are too many objects to outline here.")
        if self._footprint is not None:
            inside = self._footprint.max(axis=0)
            marks.append(
                ("region", outlines(inside, np.divide(pixels.top.shape, inside.shape)[::-1]))
            )
            words.append("The pink line bounds the region.")
        shown = Contrast.of([pixels.top])(pixels.top)
        caption, factors = " ".join(words), tuple(pixels.factors[1:])
        return (
            picture(shown, caption, self._size_um[1:], marks, (), factors, max_side_px),
            pixels,
            ids,
        )

    def _from_side(self, pixels: Projection, ids: Projection) -> list[Picture]:
        side = picture(
            Contrast.of([pixels.side])(pixels.side),
            "From the side, with the first plane at the top.",
            self._size_um[::2],
            [("kept", outlines(ids.side, (ids.factors / pixels.factors)[::-2]))],
            voxels_per_px=tuple(pixels.factors[::2]),
        )
        return [side] if _MIN_SIDE_VIEW_SHARE < 1 / side.aspect < 2 else []

    def close_ups(self) -> Group:
        """Single planes, which show what was missed as well as what was found."""
        pictures = []
        for row in _sample(self._kept, 0 if self._brief else 3, seed=1):
            box = self._box_round(row, _CLOSE_UP_PX)
            pixels = self._channel.read(box)[0, 0]
            marks = [("kept", outlines(self._labels.read(box, 0)[0, 0]))]
            shown = Contrast.of([pixels])(pixels)
            pictures.append(picture(shown, _place(row), self._size_um[1:], marks))
        about = "Single planes at full resolution, round random objects. Look for missed ones."
        return Group("Close-ups", pictures, "columns", about)

    def galleries(self, rejected: dict[str, pd.DataFrame]) -> list[Group]:
        """Random kept objects, then rejected ones under each title, all at one contrast."""
        count = 8 if self._brief else 16
        samples = {"Kept objects": _sample(self._kept, count)}
        samples |= {title: _sample(rows, count // 2) for title, rows in rejected.items()}
        rows = [row for sample in samples.values() for row in sample]
        if not rows:
            return []
        extents = [
            max(r["y_max"] - r["y_min"], r["x_max"] - r["x_min"]) for r in rows if "y_min" in r
        ]
        side_px = int(np.clip(1.6 * np.percentile(extents or [60], 90), *_TILE_SIDES_PX))
        boxes = [self._box_round(row, side_px) for row in rows]
        crops = [self._channel.read(box)[0, 0] for box in boxes]
        contrast = Contrast.of(crops)
        tiles = iter(map(self._tile, rows, boxes, map(contrast, crops)))
        about = "A random sample, each in its middle plane. All the galleries have one contrast."
        return [
            Group(title, [next(tiles) for _ in sample], "tiles", "" if index else about)
            for index, (title, sample) in enumerate(samples.items())
        ]

    def _tile(self, row: dict[str, Any], box: Box, shown: np.ndarray) -> Picture:
        ids = self._labels.read(box, 0)[0, 0]
        own = ids == row.get("label", -1)
        marks = [("other", outlines(np.where(own, 0, ids))), ("kept", outlines(own))]
        if "label" not in row:
            top, left = box.start[2:]
            corner = row["x_min"] - left - 1, row["y_min"] - top - 1
            far = row["x_max"] - left + 2, row["y_max"] - top + 2
            marks.append(("rejected", rectangle(*corner, *far)))
        facts = [f"{number(row['voxels'])} vox"]
        if self._image.info.shape[1] > 1 and "planes" in row:
            facts.append(f"{row['planes']} plane{'s' * (row['planes'] > 1)}")
        if row.get("reason") == "max_drift_px":
            facts = [f"drifts {number(row['max_drift_px'])} px"]
        caption = f"{', '.join(facts)}\n{_place(row)}"
        return picture(shown, caption, self._size_um[1:], marks)

    def _box_round(self, row: dict[str, Any], side_px: int) -> Box:
        shape = self._image.info.shape
        sides = [min(side_px, n) for n in shape[2:]]
        top, left = (
            min(max(round(row[axis]) - side // 2, 0), n - side)
            for axis, side, n in zip("yx", sides, shape[2:], strict=True)
        )
        plane = (row.get("t", 0), round(row["z"]))
        # Best-focus calls its planes z even where the file calls them frames.
        plane = (sum(plane), 0) if shape[1] == 1 else plane
        return Box.at((*plane, top, left), (1, 1, *sides))


def _sample(rows: pd.DataFrame, count: int, seed: int = 0) -> Sequence[dict[str, Any]]:
    picks = np.random.default_rng(seed).choice(len(rows), min(count, len(rows)), replace=False)
    return rows.iloc[np.sort(picks)].to_dict("records")


def _place(row: dict[str, Any]) -> str:
    return " ".join(f"{axis}{round(row[axis])}" for axis in "tzyx" if axis in row)
