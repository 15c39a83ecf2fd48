"""BlebNet rearranged for inference. The arithmetic is the same; there is less of it.

- No layer pads, so each computes only what the output needs.
- A transposed convolution becomes an ordinary 3×3 one that gives four output pixels at once.
- The two-class softmax becomes one logit, the difference of the two.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from volproc.models.blebnet import BlebNet, compress

_LAYOUT = torch.channels_last


def _subpixel(layer: nn.ConvTranspose2d, phases: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The 3×3 convolution whose position k gives the outputs 2k + phases, in y and in x."""
    # Output 2k + phase takes input k + step through tap phase - 2 step + 2. Tap 5 is zero.
    taps = [[phase - 2 * step + 2 for step in (-1, 0, 1)] for phase in phases]
    index = torch.tensor([[tap if tap in range(5) else 5 for tap in row] for row in taps])
    padded = functional.pad(layer.weight.detach(), (0, 1, 0, 1)).transpose(0, 1)
    weights = [padded[:, :, rows][:, :, :, columns] for rows in index for columns in index]
    assert layer.bias is not None
    return torch.cat(weights), layer.bias.detach().repeat(4)


def _unfold(features: Tensor) -> Tensor:
    """(N, 4C, H, W) in channels-last order, seen as (N, H, 2, W, 2, C)."""
    count, channels, height, width = features.shape
    phases = features.permute(0, 2, 3, 1).reshape(count, height, width, 2, 2, channels // 4)
    return phases.transpose(2, 3)


class FastBlebNet:
    """Maps standardised planes (N, H + 2 halo, W + 2 halo) to bleb logits (N, H, W)."""

    def __init__(
        self, network: BlebNet, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        def placed(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            weight = weight.detach().to(device, dtype).contiguous(memory_format=_LAYOUT)
            return weight, bias.detach().to(device, dtype)

        self.halo_px, self.stride_px, self._dtype = network.halo_px, network.stride_px, dtype
        self._down = [placed(layer.weight, layer.bias) for layer in network.down]  # type: ignore[arg-type]
        *deeper, last = network.up
        # Every level but the last is needed from position -1, so its pairs start one earlier.
        self._up = [placed(*_subpixel(layer, (-1, 0))) for layer in deeper]  # type: ignore[arg-type]
        self._last = placed(*_subpixel(last, (0, 1)))  # type: ignore[arg-type]
        weight, bias = network.head.weight.detach().flatten(1), network.head.bias
        assert bias is not None
        head = torch.kron(torch.eye(4), (weight[1:] - weight[:1]).cpu())
        self._head = placed(head[:, :, None, None], (bias[1] - bias[0]).repeat(4))

    @torch.inference_mode()
    def __call__(self, planes: Tensor) -> Tensor:
        height, width = (side - 2 * self.halo_px for side in planes.shape[1:])
        # With one channel, only the strides tell torch that the layout is channels last.
        features = compress(planes[:, 2:-1, 2:-1]).to(self._dtype)[..., None].permute(0, 3, 1, 2)
        skips = []
        for layer in self._down:
            features = functional.conv2d(features, *layer, stride=2).relu_()
            skips.append(features)
        skips.pop()
        for layer in self._up:
            level = len(skips)
            rows, columns = ((side >> level) + 2 + (level > 1) for side in (height, width))
            if level > 1:  # its last pair reaches one input further, through a tap of zero
                features = functional.pad(features, (0, 1, 0, 1))
            risen = _unfold(functional.conv2d(features, *layer).relu_())
            risen = risen.flatten(3, 4).flatten(1, 2)[:, :rows, :columns]
            first = (self.halo_px >> level) - 3
            skip = skips.pop().permute(0, 2, 3, 1)[:, first : first + rows, first : first + columns]
            features = torch.cat([risen, skip], dim=3).permute(0, 3, 1, 2)
        if not self._up:
            features = features[:, :, :-1, :-1]
        features = functional.conv2d(features, *self._last).relu_()
        return _unfold(functional.conv2d(features, *self._head)).reshape(-1, height, width)
