"""A time-lapse model, ready to turn frames into masks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from volproc.grid import Box, Shape, ceil_div
from volproc.io.settings import build_parameters
from volproc.kernels.cells import encode_mask
from volproc.kernels.frames import Preprocessing, unbin_frame
from volproc.models.file import Model
from volproc.models.mimo import MimoUNet
from volproc.models.mimo_inference import TILE_PX, WindowedNetwork
from volproc.models.weights import build_network


@dataclass(frozen=True)
class CellFinder:
    network: WindowedNetwork
    preprocessing: Preprocessing
    threshold: float

    @classmethod
    def load(
        cls,
        model: Model,
        stride: int | None = None,
        threshold: float | None = None,
        device: torch.device | str = "cpu",
    ) -> "CellFinder":
        return cls(
            WindowedNetwork(build_network(model, MimoUNet), stride, device),
            build_parameters(Preprocessing, model.card.preprocessing),
            threshold or model.card.threshold,
        )

    @property
    def tile_px(self) -> int:
        """In the frames' own pixels."""
        return TILE_PX * self.preprocessing.bin_px

    def mask(
        self,
        read: Callable[[Box], np.ndarray],
        quantiles: Mapping[int, np.ndarray],
        shape: Shape,
        box: Box,
    ) -> np.ndarray:
        """The mask in one (n, y, x) box of a sequence. `quantiles[i]` describes frame `i`."""
        bin_px = self.preprocessing.bin_px
        factors = (1, bin_px, bin_px)

        def read_prepared(binned: Box) -> np.ndarray:
            pieces = enumerate(read(binned.scale(factors).clip(shape)), binned.start[0])
            return np.stack([self.preprocessing.apply(piece, quantiles[i]) for i, piece in pieces])

        binned_shape = tuple(map(ceil_div, shape, factors))
        margin = int(bin_px > 1)  # interpolation reads one binned pixel further
        binned = box.coarsen(factors).grow((0, margin, margin)).clip(binned_shape)
        probabilities = self.network.predict_box(read_prepared, binned_shape, binned)
        region = box.slices_in(binned.scale(factors))[1:]
        return np.stack(
            [
                encode_mask([unbin_frame(p, bin_px)[region] for p in maps], self.threshold)
                for maps in probabilities.swapaxes(0, 1)
            ]
        )
