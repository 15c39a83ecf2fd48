"""The MIMO U-Net (Dave et al.): a 2D U-Net whose channels are the planes of a window."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional


def _double_convolution(given: int, made: int, batch_norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (given, made):
        layers.append(nn.Conv2d(channels, made, 3, padding=1, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm2d(made))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


class MimoUNet(nn.Module):
    """Maps windows (N, planes_in, H, W) to logits (N, planes_out, H, W).

    H and W are multiples of `stride_px`. Output `m * planes_in + p` is map `m` of plane `p`; a
    softmax head's background class comes last. The defaults are the paper's.
    """

    def __init__(
        self,
        planes_in: int,
        planes_out: int,
        head: Literal["sigmoid", "softmax"] = "sigmoid",
        width: int = 32,
        depth: int = 4,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        if head not in ("sigmoid", "softmax") or min(planes_in, planes_out, width, depth) < 1:
            raise ValueError("The head is sigmoid or softmax, and every size is at least 1.")
        self.planes_in, self.planes_out, self.head = planes_in, planes_out, head
        self.stride_px = 2**depth
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(
            _double_convolution(given, made, batch_norm)
            for given, made in zip([planes_in, *widths[:-1]], widths, strict=True)
        )
        rising = widths[-2::-1]
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in rising)
        self.merge = nn.ModuleList(_double_convolution(2 * n, n, batch_norm) for n in rising)
        self.logits = nn.Conv2d(width, planes_out, 1)

    def forward(self, windows: Tensor) -> Tensor:
        skips = [self.down[0](windows)]
        for level in self.down[1:]:
            skips.append(level(functional.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            features = merge(torch.cat([up(features), skips.pop()], dim=1))
        return self.logits(features)

    def activate(self, logits: Tensor) -> Tensor:
        """Turn logits into probabilities."""
        return logits.softmax(dim=1) if self.head == "softmax" else logits.sigmoid()
