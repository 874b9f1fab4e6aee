"""This module turns held-out predictions into honest probabilities, intervals and thresholds.

Predictions come as (repeats, N, ...): each of N labels was held out once in each repeat of the folds.
"""

import math
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CONFIDENCE = 0.9  # that a threshold keeps its promise on new images
COVERAGE = 0.9  # of an interval
LEAST_FOR_INTERVAL = 9  # held-out errors; the largest of nine covers nine in ten
FACTORS = torch.logspace(-1.5, 1.5, 91).tolist()


def sharpness(logits: Tensor, targets: Tensor) -> float:
    """Return the factor on `logits` (repeats, N, classes) that gives the `targets` (N,) the least cross-entropy."""
    doubt = 1 / (len(targets) + 2)  # so that a few labels that are all right do not make it certain
    logits, targets = logits.flatten(0, 1), targets.repeat(len(logits))
    return _least(lambda factor: F.cross_entropy(factor * logits, targets, label_smoothing=doubt))


def slope_and_shifts(logits: Tensor, marks: Tensor) -> tuple[float, Tensor]:
    """Return one factor for all `logits` (repeats, N, labels), and a shift for each label, as in Platt's scaling.

    `marks` (N, labels) holds 0, 1 or NaN. The factor is shared, since a rare label alone could not settle it.
    """
    known = ~marks.isnan()
    doubt = 1 / (known.sum(0) + 2)
    truth = (marks.nan_to_num() * (1 - 2 * doubt) + doubt).expand_as(logits)
    weights = known / len(logits)

    def shifts(factor: float) -> Tensor:
        # The best shift makes the probabilities add up to the number of positives. Bisection finds it.
        found = torch.zeros(marks.shape[1])
        for step in 32 / 2 ** torch.arange(16):
            found -= step * (((factor * logits + found).sigmoid() - truth) * weights).sum((0, 1)).sign()
        return found

    slope = _least(lambda factor: F.binary_cross_entropy_with_logits(factor * logits + shifts(factor), truth, weights))
    return slope, shifts(slope)


def margin(errors: np.ndarray) -> float:
    """Return the size that the error of a new image stays within nine times in ten, from `errors` (repeats, N)."""
    count = errors.shape[1]
    rank = min(count, math.ceil(round((count + 1) * COVERAGE, 9)))
    return float(np.sort(np.abs(errors))[:, rank - 1].mean())


def labels_to_promise(recall: float) -> int:
    """Return the fewest labels of a class from which a threshold can promise this recall."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(recall))


def promised_by(labels: int) -> float:
    """Return the highest recall that so many labels of a class can promise."""
    return (1 - CONFIDENCE) ** (1 / labels) if labels else 0.0


def threshold_for(recall: float, probabilities: np.ndarray) -> float:
    """Return a threshold that this share of a class's new images reach, from its labels' probabilities (repeats, N).

    The k-th lowest of N falls short only if fewer than k lie among the lowest 1 - recall of all images. That count is
    binomial, whatever the distribution of the probabilities. The kept model is none of the folds' models, and may be
    as unlucky as any, so the lowest of the repeats counts.
    """
    from scipy.stats import binom

    count = probabilities.shape[1]
    rank = int((binom.cdf(np.arange(count), count, 1 - recall) <= 1 - CONFIDENCE).sum())
    assert rank, "there are too few labels"
    return float(np.sort(probabilities)[:, rank - 1].min())


def _least(loss: Callable[[float], Tensor]) -> float:
    """Return the one of `FACTORS` with the least loss. The loss is convex, so bisection finds where it turns."""
    rises = lambda place: bool(loss(FACTORS[place + 1]) >= loss(FACTORS[place]))  # noqa: E731
    return FACTORS[bisect_left(range(len(FACTORS) - 1), True, key=rises)]
