"""Compares two sets of objects a plane at a time, so that neither has to fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from volproc.engine.progress import Progress
from volproc.io.masks import SPECK
from volproc.kernels.matching import ObjectScore, overlap_pairs, score_pairs


class Objects(Protocol):
    """Objects on the planes of an image."""

    @property
    def planes(self) -> list[int]:
        """The planes that were annotated."""

    @property
    def binary(self) -> bool:
        """Its labels are numbered within each plane, and objects go on wherever they touch."""

    def labels(self, planes: Iterable[int], *, find_specks: bool = True) -> Iterator[np.ndarray]:
        """Read planes in ascending order."""


@dataclass
class _Numbering:
    """Gives the labels of all planes ids that are the same exactly where the object is."""

    objects: Objects
    depth: int
    """Objects go on through this many planes."""
    offsets: dict[int, int] = field(default_factory=dict)
    links: list[np.ndarray] = field(default_factory=list)
    joined: np.ndarray | None = None
    _top: int = 0
    _before: np.ndarray | None = None

    def add(self, plane: int, labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Take in the next plane, and number `ids`, which are all of its labels."""
        goes_on = plane % self.depth > 0
        kept = goes_on and not self.objects.binary
        offset = self.offsets[plane] = self.offsets[plane - 1] if kept else self._top
        if goes_on and self.objects.binary and self._before is not None:
            self.links.append(
                _touching(self._before, labels) + np.array([self.offsets[plane - 1], offset])
            )
        self._before = labels
        self._top = max(self._top, offset + int(ids.max(initial=0)))
        return np.where(ids > 0, ids + offset, 0)

    def join(self) -> None:
        if self.links:
            first, second = np.concatenate(self.links).T
            graph = coo_array((np.ones(len(first), bool), (first, second)), (self._top + 1,) * 2)
            self.joined = connected_components(graph, directed=False)[1]  # 0 stays 0

    def final(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.joined is None else self.joined[ids]


@dataclass(frozen=True)
class Comparison:
    score: ObjectScore
    busy_planes: list[int]
    """The scored planes that hold an object of either side."""
    speck_px: int
    _sides: tuple[_Numbering, _Numbering]
    _matches: np.ndarray

    def outcomes(self, plane: int) -> list[np.ndarray]:
        """Masks of a plane: matched and unmatched predictions, then found and missed truths."""
        masks = []
        predicted, true, _ = next(_read_both(self._sides, [plane]))
        for side, labels, matched in zip(
            self._sides, (predicted, true), self._matches.T, strict=True
        ):
            inside = labels > 0
            hit = np.zeros_like(inside)
            ids = labels[inside].astype(np.int64) + side.offsets[plane]
            hit[inside] = np.isin(side.final(ids), matched)
            masks += [hit, inside & ~hit]
        return masks


def compare_objects(
    predicted: Objects, true: Objects, planes: Sequence[int], depth: int = 1
) -> Comparison:
    """Match objects one to one by any overlap, on `planes`.

    With a `depth` of 1, each cross-section is an object. Otherwise `planes` are whole stacks of
    that many planes, and objects are 3D and 26-connected.
    """
    sides = _Numbering(predicted, depth), _Numbering(true, depth)
    all_pairs, all_pixels, busy = [np.empty((0, 2), np.int64)], [np.empty(0, np.int64)], []
    speck_px = 0
    progress = Progress("evaluate", len(planes), "plane")
    try:
        for plane, (first, second, specks) in zip(planes, _read_both(sides, planes), strict=True):
            pairs, pixels = overlap_pairs(first, second)
            pairs[:, 0] = sides[0].add(plane, first, pairs[:, 0])
            pairs[:, 1] = sides[1].add(plane, second, pairs[:, 1])
            all_pairs.append(pairs)
            all_pixels.append(pixels)
            busy += [plane] if len(pairs) else []
            speck_px += specks
            progress.advance(1)
    finally:
        progress.close()
    pairs = np.concatenate(all_pairs)
    for column, side in enumerate(sides):
        side.join()
        pairs[:, column] = side.final(pairs[:, column])
    score, matches = score_pairs(pairs, np.concatenate(all_pixels))
    return Comparison(score, busy, speck_px, sides, matches)


def _read_both(
    sides: tuple[_Numbering, _Numbering], planes: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Read both sides without their specks, and count the specks' pixels."""
    readers = (side.objects.labels(planes, find_specks=side.depth == 1) for side in sides)
    may_have_specks = any(side.objects.binary and side.depth == 1 for side in sides)
    for first, second in zip(*readers, strict=True):
        if may_have_specks and (specks := (first == SPECK) | (second == SPECK)).any():
            yield _without(first, specks), _without(second, specks), int(specks.sum())
        else:
            yield first, second, 0


def _without(labels: np.ndarray, specks: np.ndarray) -> np.ndarray:
    """Drop objects that lie wholly in specks. A speck that both sides mark counts for neither."""
    inside = labels > 0
    dropped = np.setdiff1d(labels[specks], labels[inside & ~specks])
    return np.where(np.isin(labels, dropped), 0, labels)


def _touching(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The pairs of labels that touch across two planes, by a face, an edge or a corner."""
    rows, columns = np.nonzero(after)
    padded = np.pad(before, 1)
    near = np.stack([padded[rows + dy, columns + dx] for dy in range(3) for dx in range(3)])
    own = np.broadcast_to(after[rows, columns], near.shape)
    return overlap_pairs(near[near > 0], own[near > 0])[0]
