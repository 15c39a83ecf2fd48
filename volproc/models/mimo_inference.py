"""Runs a MIMO U-Net over any number of planes of any size, without seams."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from volproc.errors import VolprocError
from volproc.grid import BlockGrid, Box, Shape
from volproc.models.mimo import MimoUNet

TILE_PX = 512
_PHASES = ((0, 0), (0, 1), (1, 0), (1, 1))
_Weights = tuple[Tensor, Tensor]


def window_starts(count: int, window: int, stride: int) -> list[int]:
    """Where the windows over `count` planes begin. The last one ends on the last plane.

    >>> window_starts(11, window=4, stride=3), window_starts(2, window=4, stride=1)
    ([0, 3, 6, 7], [0])
    """
    last = max(count - window, 0)
    return [*range(0, last, stride), last]


class WindowedNetwork:
    """A network, prepared for inference, that averages its windows' probabilities.

    Windows are `stride` planes apart, by default side by side. Fewer planes than a window are
    mirrored to fill it. Tiled output equals the network's output on whole planes, mirrored at
    their bottom and right to a multiple of its stride. Threads may share one instance.
    """

    def __init__(
        self, network: MimoUNet, stride: int | None = None, device: torch.device | str = "cpu"
    ) -> None:
        self.window = network.planes_in
        self.stride = stride or self.window
        if self.stride > self.window:
            raise VolprocError(
                f"A stride of {stride} would skip planes: this model's window holds "
                f"{self.window}. Set stride to {self.window} or less."
            )
        self.maps = (network.planes_out - (network.head == "softmax")) // self.window
        self._device, self._activate = torch.device(device), network.activate
        self._stride_px = network.stride_px
        self._halo_px = 6 * network.stride_px - 2
        self._down = [[self._place(c) for c in _fold_norms(level)] for level in network.down]
        self._up = [
            _UpLevel(up, _fold_norms(merge), self._place)
            for up, merge in zip(network.up, network.merge, strict=True)
        ]
        self._logits = self._place(_weights(network.logits))

    def predict(self, planes: np.ndarray, tile_px: int = TILE_PX) -> np.ndarray:
        """Turn normalised planes (n, y, x) into probabilities (maps, n, y, x).

        A softmax's background class is left out.
        """
        predict = partial(self.predict_box, lambda box: planes[box.slices], planes.shape)
        if max(planes.shape[1:]) <= tile_px:
            return predict(Box.of(planes.shape))
        result = np.empty((self.maps, *planes.shape), np.float32)
        for tile in BlockGrid(planes.shape, (len(planes), tile_px, tile_px)):
            result[:, *tile.slices] = predict(tile)
        return result

    def predict_box(self, read: Callable[[Box], np.ndarray], shape: Shape, box: Box) -> np.ndarray:
        """Give the probabilities in one (n, y, x) box of a stack of `shape`, which `read` reads.

        Rounding depends on the box's y and x alone, and on torch's thread count. So boxes on a
        fixed grid of tiles give the same bits however the planes are shared out.
        """
        count, window = shape[0], self.window
        starts = window_starts(count, window, self.stride)
        starts = [start for start in starts if box.start[0] - window < start < box.stop[0]]
        unit = (self._stride_px,) * 2
        keep = Box(box.start[1:], box.stop[1:])
        seen = keep.grow((self._halo_px,) * 2).clip(shape[1:]).coarsen(unit).scale(unit)
        padded = Box((starts[0], *seen.start), (starts[-1] + window, *seen.stop))
        planes = padded.read_mirrored(read, shape)
        keep = keep.relative_to(seen)

        with torch.inference_mode():
            stack = torch.tensor(planes, dtype=torch.float32, device=self._device)
            wanted = box.slices_in(padded)[0]
            if len(starts) == 1:
                return self._maps(stack, keep)[:, wanted].cpu().numpy()
            sums = stack.new_zeros((self.maps, len(stack), *keep.shape))
            votes = stack.new_zeros((len(stack), 1, 1))
            for start in starts:
                span = slice(start - starts[0], start - starts[0] + window)
                sums[:, span] += self._maps(stack[span], keep)
                votes[span] += 1
            return sums[:, wanted].div_(votes[wanted]).cpu().numpy()

    def _maps(self, window: Tensor, keep: Box) -> Tensor:
        probabilities = self._activate(self._forward(window[None], keep))[0]
        return probabilities[: self.maps * self.window].unflatten(0, (-1, self.window))

    def _forward(self, window: Tensor, keep: Box) -> Tensor:
        """The logits in `keep`. Each rising level computes only what the next one needs."""
        features = window.contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for level in self._down:
            if skips:
                features = _max_pool(features)
            for weights in level:
                features = functional.conv2d(features, *weights, padding=1).relu_()
            skips.append(features)
        needs = [keep]
        for skip in skips[:-1]:
            needs.append(needs[-1].grow((2, 2)).clip(skip.shape[2:]).coarsen((2, 2)))
        held = Box.of(skips.pop().shape[2:])
        for up in self._up:
            need = needs.pop()
            features = _crop(features, need.slices_in(held))
            held = need.scale((2, 2))
            features = up(features, _crop(skips.pop(), held.slices))
        # As a matrix product, the 1×1 convolution is quicker and lays each output out as a plane.
        kernel, bias = self._logits
        logits = torch.addmm(bias[:, None], kernel.flatten(1), features[0].flatten(1))
        return _crop(logits.view(1, -1, *held.shape), keep.slices_in(held))

    def _place(self, weights: _Weights) -> _Weights:
        kernel, bias = weights
        return kernel.to(self._device, memory_format=torch.channels_last), bias.to(self._device)


def _weights(layer: nn.Conv2d | nn.ConvTranspose2d) -> _Weights:
    assert layer.bias is not None
    return layer.weight.detach().cpu(), layer.bias.detach().cpu()


def _fold_norms(level: nn.Module) -> list[_Weights]:
    layers = list(level.children())
    return [
        _weights(fuse_conv_bn_eval(layer, after) if isinstance(after, nn.BatchNorm2d) else layer)
        for layer, after in pairwise(layers)
        if isinstance(layer, nn.Conv2d)
    ]


def _crop(features: Tensor, region: tuple[slice, ...]) -> Tensor:
    return features[..., region[0], region[1]]


def _max_pool(features: Tensor) -> Tensor:
    """Faster than `max_pool2d`, which also finds where each maximum lies."""
    rows = torch.maximum(features[:, :, 0::2], features[:, :, 1::2])
    return torch.maximum(rows[..., 0::2], rows[..., 1::2])


class _UpLevel:
    """A rising level, without its up-sampled features or their concatenation with the skip.

    The 2×2 transposed convolution and the 3×3 one after it are both linear. Together they are a
    2×2 convolution of the coarse features for each of the four positions in a coarse pixel.
    """

    def __init__(
        self, up: nn.Module, merge: list[_Weights], place: Callable[[_Weights], _Weights]
    ) -> None:
        assert isinstance(up, nn.ConvTranspose2d)
        first, last = merge
        up_kernel, up_bias = _weights(up)
        on_up, on_skip = first[0].chunk(2, dim=1)
        response = functional.conv2d(up_kernel, on_up, padding=2).transpose(0, 1)
        phases = [response[..., 1 - y :: 2, 1 - x :: 2].flip(2, 3) for y, x in _PHASES]
        # The up-sampling's bias is constant, except where the 3×3 kernel overhangs the edge.
        offsets = functional.conv2d(up_bias[:, None, None].expand(-1, 3, 3), on_up, padding=1)
        middle = offsets[:, 1:2, 1:2]
        self._coarse, self._edges = place((torch.cat(phases), offsets - middle))
        self._skip = place((on_skip, first[1] + middle.flatten()))
        self._last = place(last)

    def __call__(self, coarse: Tensor, skip: Tensor) -> Tensor:
        features = functional.conv2d(skip, *self._skip, padding=1)
        channels, (rows, columns) = features.shape[1], coarse.shape[2:]
        phases = functional.conv2d(coarse, self._coarse, padding=1)
        # Phase (y, x) has channels of its own, and lies y rows down and x columns across.
        _, channel, down, across = phases.stride()
        group = channels * channel
        interleaved = phases.as_strided(
            (channels, rows, 2, columns, 2),
            (channel, down, down + 2 * group, across, across + group),
        )
        features.view(interleaved.shape).add_(interleaved)
        both_rows, both_columns = (slice(None, None, 2 * side - 1) for side in (rows, columns))
        features[..., both_rows, 1:-1].add_(self._edges[:, ::2, 1:2])
        features[..., 1:-1, both_columns].add_(self._edges[:, 1:2, ::2])
        features[..., both_rows, both_columns].add_(self._edges[:, ::2, ::2])
        return functional.conv2d(features.relu_(), *self._last, padding=1).relu_()
