"""BlebNet (Drake et al. 2022), and the scout that says where it is worth running."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

SCOUT_CELL_PX = 8
SCOUT_HALO_PX = 22


def compress(standardised: Tensor) -> Tensor:
    """Shrink large intensities to about their square root, so one bright spot cannot dominate."""
    return standardised.abs().mul_(0.5).add_(1).rsqrt_().mul_(standardised)


class BlebNet(nn.Module):
    """Maps standardised planes (N, 1, H, W) to background and bleb logits (N, 2, H, W).

    H and W are multiples of `stride_px`. Outputs `halo_px` or more from the edge do not depend
    on the layers' zero padding.
    """

    def __init__(self, widths: Sequence[int] = (10, 20, 30)) -> None:
        super().__init__()
        self.stride_px = 2 ** len(widths)
        self.halo_px = 3 * self.stride_px
        self.down = nn.ModuleList(
            nn.Conv2d(given, made, 5, stride=2, padding=2)
            for given, made in zip([1, *widths[:-1]], widths, strict=True)
        )
        rising = widths[::-1]
        joined = [rising[0], *(a + b for a, b in zip(rising[:-1], rising[1:], strict=True))]  # noqa: RUF007
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(given, made, 5, stride=2, padding=2, output_padding=1)
            for given, made in zip(joined, rising, strict=True)
        )
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, planes: Tensor) -> Tensor:
        return self.head(self.features(planes))

    def features(self, planes: Tensor) -> Tensor:
        """What the head sees."""
        features, skips = compress(planes), []
        for layer in self.down:
            features = layer(features).relu_()
            skips.append(features)
        skips.pop()
        for layer in self.up:
            features = layer(features).relu_()
            if skips:
                features = torch.cat([features, skips.pop()], dim=1)
        return features


class Scout(nn.Module):
    """Gives a logit for each 8×8 cell: might BlebNet mark a pixel there?

    It is trained to imitate one BlebNet, at a fortieth of the cost. It does not pad: planes of
    (H + 44, W + 44) give (H / 8, W / 8) cells.
    """

    def __init__(self, widths: Sequence[int] = (8, 16, 16, 16)) -> None:
        super().__init__()
        first, second, third, fourth = widths
        self.layers = nn.Sequential(
            nn.Conv2d(1, first, 4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(first, second, 4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(second, third, 3),
            nn.ReLU(inplace=True),
            nn.Conv2d(third, fourth, 3),
            nn.ReLU(inplace=True),
            nn.Conv2d(fourth, 1, 1),
        )

    def forward(self, planes: Tensor) -> Tensor:
        return self.from_binned(functional.avg_pool2d(planes, 2))

    def from_binned(self, binned: Tensor) -> Tensor:
        """The same, for planes that are already averaged 2×2."""
        return self.layers(compress(binned))


class BlebModel(nn.Module):
    """What a blebs model file holds. Without a scout, every tile is computed in full."""

    def __init__(
        self,
        widths: Sequence[int] = (10, 20, 30),
        scout_widths: Sequence[int] | None = (8, 16, 16, 16),
    ) -> None:
        super().__init__()
        self.network = BlebNet(widths)
        self.scout = Scout(scout_widths) if scout_widths else None


def threshold_logit(threshold: float) -> float:
    return math.log(threshold / (1 - threshold))
