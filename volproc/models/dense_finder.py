"""Finds the bleb pixels of tiles on a GPU, where computing all of a tile beats screening it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from volproc.errors import VolprocError
from volproc.kernels.intensity import Intensity
from volproc.models.blebnet import BlebModel, threshold_logit
from volproc.models.fast_blebnet import FastBlebNet
from volproc.models.file import Model
from volproc.models.weights import build_network

Precision = Literal["float32", "float16"]

_BATCH_TILES = 32
_SENT_AS = {"uint8": "uint8", "int8": "int8", "uint16": "int16", "int16": "int16"}
"""Other types go as float32. torch has few operations on uint16, so that goes as its bits."""
_finders: dict[tuple[str, Precision], tuple[str, DenseFinder]] = {}
_building = threading.Lock()


def dense_finder(model: Model, device: str, precision: Precision) -> DenseFinder:
    """The one copy of the model on a device, which all of a worker's threads use."""
    with _building:
        if _finders.get((device, precision), ("",))[0] != model.sha256:
            _finders[device, precision] = model.sha256, DenseFinder(model, device, precision)
        return _finders[device, precision][1]


class DenseFinder:
    """Raw pixels go up, and packed bits come down.

    One thread queues its kernels at a time, and waits for them without the lock. So while the
    device computes, other threads read, send, and queue what comes next.
    """

    def __init__(self, model: Model, device: str, precision: Precision) -> None:
        self._device = torch.device(device)
        self._is_cuda = self._device.type == "cuda"
        network = build_network(model, BlebModel).network
        self._network = FastBlebNet(network, device, getattr(torch, precision))
        self.halo_px = self._network.halo_px
        self.batch_tiles = _BATCH_TILES if self._is_cuda else 2
        self._bit_values = torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.uint8).to(device)
        self._queueing = threading.Lock()
        self._uploads = torch.cuda.Stream(self._device) if self._is_cuda else None

    def find(
        self,
        planes: np.ndarray,
        corners: Sequence[Sequence[int]],
        tile: Sequence[int],
        intensity: Intensity,
        threshold: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The masks of tiles, packed along x, and whether each one's logits were finite.

        Each corner is the (plane, y, x) in `planes` at which a tile's halo starts.
        """
        if planes.dtype.kind == "f":  # missing pixels are filled in from their neighbours
            planes, intensity = intensity.standardise(planes), Intensity(0.0, 1.0)
        staged = self._stage(planes)
        while True:
            batch_tiles = self.batch_tiles
            try:
                with torch.cuda.device(self._device) if self._is_cuda else nullcontext():
                    return self._compute(
                        staged, planes.dtype, corners, tile, intensity, threshold, batch_tiles
                    )
            except torch.OutOfMemoryError:
                pass  # dealt with below, once the error has let go of its tensors
            if batch_tiles == 1:
                raise VolprocError(
                    f"{self._device} has too little free memory for one block. Stop whatever "
                    "else is using it, or use a smaller --block or fewer --workers."
                )
            self.batch_tiles = min(self.batch_tiles, batch_tiles // 2)
            if self._is_cuda:
                torch.cuda.synchronize(self._device)
                torch.cuda.empty_cache()

    def _stage(self, planes: np.ndarray) -> Tensor:
        sent_as = _SENT_AS.get(planes.dtype.name, "float32")
        staged = torch.empty(planes.shape, dtype=getattr(torch, sent_as), pin_memory=self._is_cuda)
        np.copyto(staged.numpy(), planes, casting="unsafe")
        return staged

    @torch.inference_mode()
    def _compute(
        self,
        staged: Tensor,
        dtype: np.dtype,
        corners: Sequence[Sequence[int]],
        tile: Sequence[int],
        intensity: Intensity,
        threshold: float,
        batch_tiles: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        with torch.cuda.stream(self._uploads) if self._is_cuda else nullcontext():
            planes = staged.to(self._device)  # waits for its own stream only
        height, width = (side + 2 * self.halo_px for side in tile)
        tiles = [planes[n, y : y + height, x : x + width] for n, y, x in corners]
        # Always a full batch: another shape might take another kernel, which rounds differently.
        tiles += tiles[:1] * (-len(tiles) % batch_tiles)
        masks, totals = [], []
        try:
            with self._queueing:
                for first in range(0, len(tiles), batch_tiles):
                    batch = torch.stack(tiles[first : first + batch_tiles])
                    logits = self._network(_standardise(batch, dtype, intensity)).float()
                    totals.append(logits.sum((1, 2)))
                    masks.append(self._pack(logits > threshold_logit(threshold)))
                bits = torch.cat(masks)[: len(corners)].to("cpu", non_blocking=True)
                finite = torch.cat(totals)[: len(corners)].isfinite().to("cpu", non_blocking=True)
                done = torch.cuda.current_stream().record_event() if self._is_cuda else None
        except BaseException:
            if self._is_cuda:  # queued kernels still read `planes`, which is another stream's
                torch.cuda.synchronize(self._device)
            raise
        if done is not None:
            done.synchronize()
        return bits.numpy(), finite.numpy()

    def _pack(self, masks: Tensor) -> Tensor:
        """As `np.packbits` along the last axis."""
        return (masks.unflatten(-1, (-1, 8)) * self._bit_values).sum(-1, dtype=torch.uint8)


def _standardise(batch: Tensor, dtype: np.dtype, intensity: Intensity) -> Tensor:
    """The arithmetic of `Intensity.standardise`, on the device."""
    if dtype == np.uint16:
        batch = batch.int().bitwise_and_(0xFFFF)
    return batch.float().sub_(intensity.centre).mul_(1 / intensity.spread)
