"""Compares two groups of animals, of which some, all or none have a value in both."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit


@dataclass(frozen=True)
class Difference:
    """Figures that need two animals a group, or some spread, are NaN without."""

    test: str
    pairs: int
    difference: float
    ci_low: float = math.nan
    ci_high: float = math.nan
    p: float = math.nan


def compare_means(first: Mapping[str, float], second: Mapping[str, float]) -> Difference:
    """Test `second` minus `first`, given each animal's value, with a 95% interval.

    This is the t-test for partially overlapping samples with unequal variances. With no animal
    in both groups it is Welch's test, and with all in both it is the paired one.
    """
    both = [animal for animal in first if animal in second]
    a, b = (np.array(list(group.values()), float) for group in (first, second))
    alone = len(a) + len(b) - 2 * len(both)
    test = "Welch" if not both else "partly paired" if alone else "paired"
    difference = float(b.mean() - a.mean())
    if min(len(a), len(b)) < 2:
        return Difference(test, len(both), difference)
    squares = np.array([a.var(ddof=1) / len(a), b.var(ddof=1) / len(b)])
    variance = squares.sum()
    # Two pairs among other animals always correlate perfectly, which says nothing.
    if len(both) > 2 or not alone:
        pairs = np.array([[group[animal] for animal in both] for group in (first, second)])
        correlation = np.corrcoef(pairs)[0, 1] if np.ptp(pairs, axis=1).all() else 0.0
        shared = len(both) / math.sqrt(len(a) * len(b))
        variance -= 2 * correlation * shared * math.sqrt(squares.prod())
    if variance <= 1e-12 * squares.sum():
        return Difference(test, len(both), difference)
    welch = squares.sum() ** 2 / (squares**2 / [len(a) - 1, len(b) - 1]).sum()
    freedom = len(both) - 1 + (welch - len(both) + 1) * alone / (len(a) + len(b))
    margin = float(stdtrit(freedom, 0.975) * math.sqrt(variance))
    p = float(2 * stdtr(freedom, -abs(difference) / math.sqrt(variance)))
    return Difference(test, len(both), difference, difference - margin, difference + margin, p)


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Adjust for several comparisons. NaN stays, and is not counted.

    >>> holm([0.03, float("nan"), 0.01, 0.04]).round(3).tolist()
    [0.06, nan, 0.03, 0.06]
    """
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.isfinite(adjusted).sum()]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)
