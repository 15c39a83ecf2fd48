"""One-to-one matching of predicted and true objects, and the scores that follow from it."""

from dataclasses import astuple, dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching


@dataclass(frozen=True)
class ObjectScore:
    """Counts of objects, and of the pixels that they cover. Scores of several images add up.

    Where there is nothing to get wrong a ratio is 1 if both sides are empty, and otherwise 0.

    >>> score = ObjectScore(matched=3, predicted=4, true=6)
    >>> score.precision, score.recall, score.f1
    (0.75, 0.5, 0.6)
    """

    matched: int = 0
    predicted: int = 0
    true: int = 0
    shared_px: int = 0
    covered_px: int = 0
    """Pixels in an object of either side."""

    def __add__(self, other: "ObjectScore") -> "ObjectScore":
        return ObjectScore(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def precision(self) -> float:
        return self._ratio(self.matched, self.predicted)

    @property
    def recall(self) -> float:
        return self._ratio(self.matched, self.true)

    @property
    def f1(self) -> float:
        return self._ratio(2 * self.matched, self.predicted + self.true)

    @property
    def object_jaccard(self) -> float:
        """TP / (TP + FP + FN), over objects."""
        return self._ratio(self.matched, self.predicted + self.true - self.matched)

    @property
    def jaccard(self) -> float:
        """Intersection over union, over pixels."""
        return self._ratio(self.shared_px, self.covered_px)

    def _ratio(self, part: int, whole: int) -> float:
        return part / whole if whole else float(self.predicted == self.true == 0)


def overlap_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the (n, 2) pairs of ids that share a pixel in two label arrays, and how many each.

    0 is background. A pair with a 0 in it counts the part of an object that the other side lacks,
    so every object appears in some pair.

    >>> pairs, pixels = overlap_pairs(np.array([0, 1, 1, 1]), np.array([0, 0, 7, 7]))
    >>> pairs.tolist(), pixels.tolist()
    ([[1, 0], [1, 7]], [1, 2])
    """
    covered = np.logical_or(first, second)
    first_ids, rows = np.unique(first[covered].astype(np.int64), return_inverse=True)
    second_ids, columns = np.unique(second[covered].astype(np.int64), return_inverse=True)
    width = max(len(second_ids), 1)
    keys, pixels = np.unique(rows * width + columns, return_counts=True)
    return np.column_stack([first_ids[keys // width], second_ids[keys % width]]), pixels


def match_pairs(candidates: np.ndarray) -> np.ndarray:
    """Choose as many of the (n, 2) pairs of ids as can be, using no id of a side twice.

    >>> match_pairs(np.array([[1, 7], [1, 8], [2, 7]])).tolist()
    [[1, 8], [2, 7]]
    """
    if not len(candidates):
        return np.empty((0, 2), np.int64)
    first_ids, rows = np.unique(candidates[:, 0], return_inverse=True)
    second_ids, columns = np.unique(candidates[:, 1], return_inverse=True)
    graph = csr_array((np.ones(len(rows), bool), (rows.astype(np.int32), columns.astype(np.int32))))
    partners = maximum_bipartite_matching(graph, perm_type="column")
    return np.column_stack([first_ids[partners >= 0], second_ids[partners[partners >= 0]]])


def score_pairs(pairs: np.ndarray, pixels: np.ndarray) -> tuple[ObjectScore, np.ndarray]:
    """Score (predicted, true) `overlap_pairs`, which may repeat, and give the matched pairs."""
    overlapping = pairs.all(axis=1)
    matches = match_pairs(pairs[overlapping])
    predicted, true = (int(np.count_nonzero(np.unique(ids))) for ids in pairs.T)
    shared_px, covered_px = int(pixels[overlapping].sum()), int(pixels.sum())
    return ObjectScore(len(matches), predicted, true, shared_px, covered_px), matches


def score_labels(predicted: np.ndarray, true: np.ndarray) -> ObjectScore:
    """Score one label array against another. Objects match one to one, by any overlap."""
    return score_pairs(*overlap_pairs(predicted, true))[0]
