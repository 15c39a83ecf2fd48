"""The Cell Tracking Challenge's SEG and DET measures, frame by frame."""

from dataclasses import astuple, dataclass

import numpy as np

from volproc.kernels.matching import overlap_pairs

_SPLIT_COST, _MISSED_COST, _SPURIOUS_COST = 5, 10, 1


@dataclass(frozen=True)
class CtcScore:
    """What one comparison counted. Scores of several frames add up.

    >>> CtcScore(references=25, splits=5, missed=5, spurious=3).det
    0.688
    """

    references: int = 0
    jaccard_sum: float = 0.0
    splits: int = 0
    missed: int = 0
    spurious: int = 0

    def __add__(self, other: "CtcScore") -> "CtcScore":
        return CtcScore(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def seg(self) -> float | None:
        return self.jaccard_sum / self.references if self.references else None

    @property
    def det(self) -> float | None:
        from_nothing = _MISSED_COST * self.references
        cost = (
            _SPLIT_COST * self.splits + _MISSED_COST * self.missed + _SPURIOUS_COST * self.spurious
        )
        return max(from_nothing - cost, 0) / from_nothing if self.references else None


def score_frame(result: np.ndarray, reference: np.ndarray, border_px: int = 0) -> CtcScore:
    """Compare two label images. A result matches a reference object that it more than half covers.

    Objects that lie wholly within `border_px` of the edge, in y and x, are left out on both sides.
    """
    pairs, shared_px = overlap_pairs(result, reference)
    kept, areas_px = [], []
    for ids, labels in zip(pairs.T, (result, reference), strict=True):
        index = np.unique(ids, return_inverse=True)[1]
        areas_px.append(np.bincount(index, shared_px)[index])
        inner = labels[..., border_px : -border_px or None, border_px : -border_px or None]
        kept.append(np.isin(ids, np.unique(inner[inner != 0])) if border_px else ids != 0)
    matched = kept[0] & kept[1] & (2 * shared_px > areas_px[1])
    jaccard = shared_px[matched] / (areas_px[0] + areas_px[1] - shared_px)[matched]
    results, references = (len(np.unique(ids[k])) for ids, k in zip(pairs.T, kept, strict=True))
    matching_results = len(np.unique(pairs[matched, 0]))
    return CtcScore(
        references,
        float(jaccard.sum()),
        splits=len(jaccard) - matching_results,
        missed=references - len(jaccard),
        spurious=results - matching_results,
    )
