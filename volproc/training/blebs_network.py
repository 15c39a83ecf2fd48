"""BlebNet's loss and validation, and the choice of its threshold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from volproc.grid import Box, round_up
from volproc.kernels.matching import ObjectScore, score_labels
from volproc.kernels.outlines import CROSS
from volproc.models.blebnet import BlebNet, threshold_logit
from volproc.training.blebs_crops import Plane, edge_weights
from volproc.training.step import to_tensor

THRESHOLDS = tuple(np.arange(0.2, 0.91, 0.05).round(2).tolist())
_MIN_SECTION_PX = 10
"""Smaller objects are left out of a plane's score, as `min_voxels` leaves them out of a count."""
_PRIOR_LOGIT = -3.0


def start_from_background(network: BlebNet) -> None:
    """Blebs are rare. A new network that knows so wastes no steps on learning it."""
    assert network.head.bias is not None
    network.head.bias.data[:] = torch.tensor([-_PRIOR_LOGIT / 2, _PRIOR_LOGIT / 2])


def bleb_logits(network: BlebNet, images: Tensor) -> Tensor:
    """Give (n, y, x) logits, whose sigmoid is the two-class softmax's probability of a bleb."""
    head = network.head
    assert head.bias is not None
    features = network.features(images).permute(0, 2, 3, 1)
    return features @ (head.weight[1] - head.weight[0]).flatten() + (head.bias[1] - head.bias[0])


def bleb_loss(network: BlebNet, images: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The paper's weighted cross-entropy."""
    logits = bleb_logits(network, images)
    return functional.binary_cross_entropy_with_logits(logits, targets, weights)


@torch.no_grad()
def plane_logits(network: BlebNet, image: np.ndarray, region: Box | None = None) -> np.ndarray:
    """Run a region of a standardised plane, or all of it, just as inference does."""
    region = region or Box.of(image.shape)
    whole = Box.at(region.start, [round_up(n, network.stride_px) for n in region.shape])
    box = whole.grow((network.halo_px, network.halo_px))
    padded = box.cut_mirrored(image).astype(np.float32)
    logits = bleb_logits(network, to_tensor(padded[None, None], network.head.weight.device))
    return logits[0].cpu().numpy()[region.slices_in(box)]


def find_sections(logits: np.ndarray, threshold: float) -> np.ndarray:
    """Label the objects of one plane, after the rules' opening."""
    mask = cv2.morphologyEx(
        (logits > threshold_logit(threshold)).view(np.uint8), cv2.MORPH_OPEN, CROSS
    )
    _, labels, measures, _ = cv2.connectedComponentsWithStats(mask)
    return labels * (measures[:, cv2.CC_STAT_AREA] >= _MIN_SECTION_PX)[labels.astype(int)]


@dataclass(frozen=True)
class Validation:
    """Regions of planes that training never draws from."""

    regions: Sequence[tuple[Plane, Box]]

    def __call__(self, network: nn.Module) -> dict[str, float]:
        logits = self.logits(network)
        total = 0.0
        for (plane, box), values in zip(self.regions, logits, strict=True):
            distance = plane.distance_px[box.slices]
            losses = np.logaddexp(0, np.where(distance == 0, -values, values))
            total += float((losses * edge_weights(distance)).sum())
        score = self.score(logits, 0.5)
        loss = total / sum(box.size for _, box in self.regions)
        return {"loss": loss, "jaccard": score.jaccard, "f1": score.f1}

    def logits(self, network: nn.Module) -> list[np.ndarray]:
        assert isinstance(network, BlebNet)
        return [plane_logits(network, plane.image, box) for plane, box in self.regions]

    def score(self, logits: Sequence[np.ndarray], threshold: float) -> ObjectScore:
        total = ObjectScore()
        for (plane, box), values in zip(self.regions, logits, strict=True):
            truth = cv2.connectedComponents(plane.mask[box.slices].view(np.uint8))[1]
            total += score_labels(find_sections(values, threshold), truth)
        return total

    def choose_threshold(self, logits: Sequence[np.ndarray]) -> tuple[float, ObjectScore]:
        """Find objects best, and outline them well. Few objects make F1 jumpy, so smooth it."""
        scores = [self.score(logits, threshold) for threshold in THRESHOLDS]
        merit = np.array([score.f1 + 0.5 * score.jaccard for score in scores])
        merit = np.convolve(np.pad(merit, 2, "edge"), np.array([1, 2, 3, 2, 1]) / 9, "valid")
        best = int(np.argmax(merit - 0.02 * np.abs(np.array(THRESHOLDS) - 0.5)))
        return THRESHOLDS[best], scores[best]
