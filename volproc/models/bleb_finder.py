"""Finds the bleb pixels of tiles on a CPU: in full, or only where the screen says to look."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from volproc.kernels.intensity import Intensity
from volproc.kernels.screening import Screen, bin_plane, cells_reached, cover_cells, is_only_noise
from volproc.models.blebnet import SCOUT_CELL_PX, SCOUT_HALO_PX, BlebModel, threshold_logit
from volproc.models.fast_blebnet import FastBlebNet
from volproc.models.file import Model
from volproc.models.weights import build_network

SMALLEST_TILE_PX = 32
_PATCH_COSTS = {1: 9, 2: 16, 3: 24, 4: 32, 6: 61}
"""By its side in cells, what a patch with its halo costs, in cells of a whole tile."""
_BATCH_CELLS = 512


class Tile:
    """A tile's pixels with their halo, and what is known of its mask so far."""

    def __init__(self, pixels: np.ndarray, halo_px: int) -> None:
        self.pixels = pixels
        self.shape = tuple(side - 2 * halo_px for side in pixels.shape)
        cells = [side // SCOUT_CELL_PX for side in self.shape]
        self.bits = np.zeros((self.shape[0], cells[1]), np.uint8)
        """The mask, packed along x: a byte is one row of one cell."""
        self.computed = np.zeros(cells, bool)
        self.wanted = np.zeros(cells, bool)


class _Patch(NamedTuple):
    tile: Tile
    y: int
    x: int
    side: int


class BlebFinder:
    """A tile's mask depends on that tile alone, never on which others it is computed with."""

    def __init__(self, model: Model, intensity: Intensity, threshold: float) -> None:
        cv2.setNumThreads(1)
        networks = build_network(model, BlebModel)
        self._network = FastBlebNet(networks.network)
        self._scout = networks.scout and networks.scout.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._intensity, self._logit = intensity, threshold_logit(threshold)
        self.halo_px = self._network.halo_px

    @property
    def can_screen(self) -> bool:
        """Patches start on the scout's cells, which must lie on the network's coarsest grid."""
        return self._scout is not None and self._network.stride_px == SCOUT_CELL_PX

    def masks(self, pixels: np.ndarray) -> np.ndarray:
        """The exact masks of planes with their halo."""
        logits = self._network(torch.from_numpy(self._intensity.standardise(pixels)))
        return logits.numpy() > self._logit

    def scout(self, pixels: np.ndarray, skip_noise: bool) -> np.ndarray | None:
        """The scout's logit for each cell of a tile. None if the tile is skipped as noise."""
        spare = self.halo_px - SCOUT_HALO_PX
        pixels = pixels[spare:-spare, spare:-spare]
        binned = bin_plane(pixels, 2).astype(np.float32, copy=False)
        if skip_noise and is_only_noise(pixels, binned):
            return None
        assert self._scout is not None
        if pixels.dtype.kind == "f" and not np.isfinite(binned).all():
            binned = bin_plane(self._intensity.standardise(pixels), 2)
        else:
            binned = self._intensity.standardise(binned)
        with torch.inference_mode():
            planes = torch.from_numpy(binned)[None, :, :, None].permute(0, 3, 1, 2)
            return self._scout.from_binned(planes)[0, 0].numpy()

    def find(self, tiles: Iterable[Tile], screen: Screen) -> None:
        """Fill in the masks of tiles."""
        waiting = []
        for tile in tiles:
            if screen.scout_cutoff is None:
                self._compute_whole(tile)
            elif (logits := self.scout(tile.pixels, screen.skip_noise)) is not None:
                tile.wanted = logits > screen.scout_cutoff
                waiting.append(tile)
            if not tile.wanted.any():  # free its memory while that is still in the cache
                tile.pixels = tile.pixels[:0].copy()
        self.compute_wanted(waiting)

    def compute_wanted(self, tiles: Sequence[Tile]) -> None:
        """Compute patches over the wanted cells, and on wherever a bleb runs out of its patch."""
        batch_cells = _BATCH_CELLS
        while patches := [patch for tile in tiles for patch in self._plan_patches(tile)]:
            for side in _PATCH_COSTS:
                alike = [patch for patch in patches if patch.side == side]
                batch = batch_cells // (side + 2) ** 2
                for first in range(0, len(alike), batch):
                    self._compute_patches(alike[first : first + batch], batch)
            tiles = list({id(patch.tile): patch.tile for patch in patches}.values())
            batch_cells = _BATCH_CELLS // 4  # few blebs outgrow their first patch

    def _plan_patches(self, tile: Tile) -> list[_Patch]:
        squares = cover_cells(tile.wanted & ~tile.computed, list(_PATCH_COSTS))
        patches = [_Patch(tile, *square) for square in squares]
        if sum(_PATCH_COSTS[patch.side] for patch in patches) <= tile.wanted.size:
            return patches
        self._compute_whole(tile)
        return []

    def _compute_whole(self, tile: Tile) -> None:
        tile.bits = np.packbits(self.masks(tile.pixels[None])[0], axis=1)
        tile.computed[:] = True

    def _compute_patches(self, patches: list[_Patch], batch: int) -> None:
        inner_px = patches[0].side * SCOUT_CELL_PX
        outer_px = inner_px + 2 * self.halo_px
        # Always a full batch: another shape might take another kernel, which rounds differently.
        pixels = np.zeros((batch, outer_px, outer_px), patches[0].tile.pixels.dtype)
        for slot, (tile, y, x, _) in zip(pixels, patches, strict=False):
            slot[:] = tile.pixels[y * SCOUT_CELL_PX :, x * SCOUT_CELL_PX :][:outer_px, :outer_px]
        masks = self.masks(pixels)[: len(patches)]
        for (tile, y, x, side), bits in zip(patches, np.packbits(masks, axis=2), strict=True):
            tile.bits[y * SCOUT_CELL_PX : y * SCOUT_CELL_PX + inner_px, x : x + side] = bits
            tile.computed[y : y + side, x : x + side] = True
        for index, row, column in np.argwhere(cells_reached(masks, SCOUT_CELL_PX)).tolist():
            tile, y, x, _ = patches[index]
            y, x = y + row - 1, x + column - 1
            if 0 <= y < tile.wanted.shape[0] and 0 <= x < tile.wanted.shape[1]:
                tile.wanted[y, x] = True
