"""Labels each block alone, then finds which of its fragments continue in other blocks.

A fragment, and later an object, is named by the key of its first voxel. No block needs to know
how many fragments another has, and sorting the names gives SciPy's numbering.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from volproc.engine.job import Job
from volproc.engine.stage import Outcome, Stage
from volproc.grid import BlockGrid, Box, round_up
from volproc.io.fingerprint import digest
from volproc.io.image import Channel
from volproc.io.location import Location
from volproc.io.named_arrays import encode_arrays, read_arrays
from volproc.kernels.objects import Table, add_sums, plane_sums, stack_rows, take_rows
from volproc.kernels.runs import Raster, Runs, first_of_component, name_objects, touching
from volproc.ops.foreground import Foreground

_SMALLEST_READ = (1, 8, 128, 128)


@dataclass(frozen=True)
class Renaming:
    """A sorted lookup from names to other names, or to ids."""

    old: np.ndarray
    new: np.ndarray

    def __call__(self, names: np.ndarray, otherwise: np.ndarray | int) -> np.ndarray:
        if not len(self.old):
            return np.broadcast_to(otherwise, names.shape).copy()
        at = np.searchsorted(self.old, names).clip(max=len(self.old) - 1)
        return np.where(self.old[at] == names, self.new[at], otherwise)


class ByBlock:
    """Finds the entries of an array that belong to one block."""

    def __init__(self, blocks: np.ndarray) -> None:
        self._order = np.argsort(blocks, kind="stable")
        self.blocks, counts = np.unique(blocks, return_counts=True)
        self._starts = np.append(0, np.cumsum(counts))

    def __getitem__(self, block: int) -> np.ndarray:
        first, last = np.searchsorted(self.blocks, [block, block + 1])
        return self._order[self._starts[first] : self._starts[last]]


def read_under(channel: Channel, runs: Runs, box: Box) -> np.ndarray:
    """An array for `box` in which only the chunks under the runs are read."""
    cells = runs.cells(tuple(map(round_up, _SMALLEST_READ, channel.image.grain)), box)
    if cells == [box]:
        return channel.read(box)
    pixels = np.zeros(box.shape, channel.image.info.dtype)
    for cell in cells:
        pixels[cell.slices_in(box)] = channel.read(cell)
    return pixels


@dataclass(frozen=True)
class FragmentFiles:
    """What each block keeps. The part that its neighbours read is in a file of its own."""

    folder: Location
    grid: BlockGrid

    @property
    def raster(self) -> Raster:
        return Raster(self.grid.shape)

    def file(self, index: int, part: str) -> Location:
        return self.folder / f"{index // 1000}/{index}.{part}"

    def runs(self, index: int) -> Runs:
        """A block's runs, with the name of their fragment as their value."""
        runs = read_arrays(self.file(index, "runs"))["runs"]
        start = np.cumsum(runs["step"])
        return Runs(self.raster, start, start + runs["length"], runs["fragment"])

    def owned_runs(self, box: Box, joins: Renaming) -> Runs:
        """The whole of each object that starts in `box`, with the object's name as the value."""
        index = self.grid.index(box)
        runs = Runs.merged([self.runs(block) for block in (index, *self._others(index, joins))])
        names = joins(runs.value, runs.value)
        return runs.with_values(names)[self.raster.blocks(names, self.grid) == index]

    def owned_sums(self, box: Box, joins: Renaming) -> Table:
        """The whole sums of each object that starts in `box`."""
        index = self.grid.index(box)
        files = [self.file(index, "sums")]
        files += [self.file(block, "border") for block in self._others(index, joins)]
        sums = stack_rows([read_arrays(file)["sums"] for file in files])
        sums["object"] = joins(sums["object"], sums["object"])
        return add_sums(take_rows(sums, self.raster.blocks(sums["object"], self.grid) == index))

    def _others(self, index: int, joins: Renaming) -> list[int]:
        return sorted(set(self.raster.blocks(joins.old, self.grid).tolist()) - {index})


@dataclass(frozen=True)
class _LabelBlock:
    foreground: Foreground
    intensity: Channel | None
    connectivity: int
    files: FragmentFiles

    def __call__(self, box: Box) -> Outcome:
        found = self.foreground.find(box)
        if not len(runs := found.runs):
            return Outcome()
        names = name_objects(runs, self.connectivity)
        pixels = found.pixels
        if pixels is None and self.intensity is not None:
            pixels = read_under(self.intensity, runs, box)
        sums = plane_sums(runs, names, pixels, box)
        steps = {"step": np.diff(runs.start, prepend=0), "length": runs.length.astype(np.int32)}
        parts = {
            "runs": encode_arrays(runs=steps | {"fragment": names}),
            "sums": encode_arrays(sums=sums),
        }
        on_faces = runs.on_faces(box)
        if on_faces.any():
            faces = runs[on_faces]
            parts["border"] = encode_arrays(
                faces={"start": faces.start, "stop": faces.stop, "value": faces.value},
                names={"fragment": names[on_faces]},
                sums=take_rows(sums, np.isin(sums["object"], names[on_faces])),
            )
        index = self.files.grid.index(box)
        files = {self.files.file(index, part).url: data for part, data in parts.items()}
        return Outcome(files, value={"border": "border" in parts})


@dataclass(frozen=True)
class _LinkBlock:
    """Gives the pairs of fragments that touch between a block and its earlier neighbours."""

    files: FragmentFiles
    connectivity: int

    def __call__(self, blocks: list[int]) -> np.ndarray:
        near = self.files.grid.box(blocks[-1]).grow((0, 1, 1, 1))
        faces, names = [], []
        for block in blocks:
            border = read_arrays(self.files.file(block, "border"))
            runs = Runs(self.files.raster, **border["faces"])
            faces.append(runs.clip(near))
            names.append(runs.with_values(border["names"]["fragment"]).clip(near))
        name = Runs.merged(names).value
        ends = zip(*touching(Runs.merged(faces), self.connectivity), strict=True)
        one, other = (name[np.concatenate(end)] for end in ends)
        one, other = one[one != other], other[one != other]
        order = np.lexsort((one, other))
        pairs = np.stack([one[order], other[order]])
        return pairs[:, np.diff(pairs, axis=1, prepend=-1).any(axis=0)]


@dataclass(frozen=True)
class Fragments:
    """The fragments of a volume, and how they join into objects."""

    files: FragmentFiles
    fingerprint: str
    occupied: list[int]
    """The blocks that hold any foreground."""
    joins: Renaming
    """From each fragment that is not the first of its object to the one that is."""

    @cached_property
    def _by_block(self) -> tuple[ByBlock, ByBlock]:
        raster, grid = self.files.raster, self.files.grid
        return ByBlock(raster.blocks(self.joins.old, grid)), ByBlock(
            raster.blocks(self.joins.new, grid)
        )

    def joins_for(self, block: int) -> Renaming:
        """The joins of a block's own fragments, and of the objects that start in it."""
        which = np.union1d(*(lookup[block] for lookup in self._by_block))
        return Renaming(self.joins.old[which], self.joins.new[which])


def find_fragments(
    job: Job,
    foreground: Foreground,
    fingerprint: str,
    grid: BlockGrid,
    connectivity: int,
    intensity: Channel | None = None,
    name: str = "label",
) -> Fragments:
    """Label across blocks. `fingerprint` covers the foreground and the intensity."""
    files = FragmentFiles(job.folder(name), grid)
    fingerprint = digest(fingerprint, connectivity, grid.block)
    task = _LabelBlock(foreground, intensity, connectivity, files)
    blocks = job.run(Stage(name, grid, task, fingerprint)).values
    bordered = {index for index, value in blocks.items() if value["border"]}
    joins_file = job.folder(f"{name}-join") / "joins"

    def neighbourhood(index: int) -> list[int]:
        near = grid.touching(grid.box(index).grow((0, 1, 1, 1)))
        return [block for block in near if block <= index and block in bordered]

    def join() -> Outcome:
        groups = (group for group in map(neighbourhood, sorted(bordered)) if len(group) > 1)
        found = job.engine.gather(_LinkBlock(files, connectivity), groups)
        pairs = np.concatenate([np.zeros((2, 0), np.int64), *found], axis=1)
        names, nodes = np.unique(pairs, return_inverse=True)
        first = names[first_of_component(len(names), *nodes.reshape(pairs.shape))]
        joins = {"old": names[first != names], "new": first[first != names]}
        return Outcome({joins_file.url: encode_arrays(joins=joins)})

    job.run_here(f"{name}-join", fingerprint, join)
    return Fragments(files, fingerprint, list(blocks), Renaming(**read_arrays(joins_file)["joins"]))
