"""This module compares classifiers on the same held-out labels, with standard errors."""

import math
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """An estimate is a measured value with its standard error."""

    value: float
    error: float  # one standard error


def balanced_mean(values: np.ndarray, labels: np.ndarray, units: np.ndarray) -> Estimate:
    """Return the mean over classes of each class's mean. Rows of one unit, such as a slide, count as one sample.

    Given the difference of two classifiers' hits, it is the paired comparison.
    """
    _, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights = 1 / (counts[inverse] * len(counts))
    mean = weights @ values
    deviations = np.bincount(np.unique(units, return_inverse=True)[1], weights * (values - mean))
    n = len(deviations)
    # Two imagined samples, one wrong each way, so that a handful of agreeing labels does not look certain.
    return Estimate(float(mean), math.sqrt(deviations @ deviations * n / max(1, n - 1) + 2 / n**2))


def first_good(hits: list[np.ndarray], labels: np.ndarray, units: np.ndarray, margin: float = 1) -> int:
    """Return the place of the first candidate that is within `margin` standard errors of the best."""
    best = max(hits, key=lambda hit: balanced_mean(hit, labels, units).value)
    gaps = (balanced_mean(best - hit, labels, units) for hit in hits)
    return next(number for number, gap in enumerate(gaps) if gap.value <= margin * gap.error)
