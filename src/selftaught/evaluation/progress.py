"""This module tells how accurate a model is while labels are still coming in, and whether more of them help."""

import math
from dataclasses import dataclass

import numpy as np

Z = 1.96  # for 95%
LEAST = 8  # random images, below which an interval says nothing
SMALL_GAIN = 0.02


@dataclass(frozen=True)
class Accuracy:
    """The share of `images` that a model got right, with Wilson's 95% interval."""

    value: float
    low: float
    high: float
    images: int


def accuracy_of(hits: np.ndarray) -> Accuracy | None:
    """Estimate accuracy from whether each image of a random sample was predicted right, or return None if too few."""
    if (count := len(hits)) < LEAST:
        return None
    share = float(hits.mean())
    middle = (count * share + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return Accuracy(share, max(0.0, middle - reach), min(1.0, middle + reach), count)


def has_levelled(changed: float, hits: np.ndarray, earlier_hits: np.ndarray) -> bool:
    """Tell whether a model is plainly no more than a little better than an earlier one with fewer labels.

    Accuracy cannot rise by more than the share of the pool whose prediction has `changed`. On a hard task predictions
    keep changing without getting better, which the two models' hits on one random sample show.
    """
    if changed < SMALL_GAIN:
        return True
    gains = np.concatenate([hits.astype(float) - earlier_hits, [1, -1]])  # so that no disagreement is not certainty
    return bool(gains.mean() + gains.std() / math.sqrt(len(gains)) < SMALL_GAIN)
