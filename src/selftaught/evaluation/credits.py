"""This module shares a metric out among the images, as an accuracy is shared out into hits.

An image's credit is the metric plus its influence on it. So the mean credit is the metric, and standard errors and
paired comparisons work as they do for a mean.
"""

import numpy as np


def average_precision_credits(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the credits (N,) for one label. `truth` holds 0, 1, or NaN for an image that is not to count."""
    known = np.flatnonzero(~np.isnan(truth))
    _, place = np.unique(-scores[known], return_inverse=True)  # equal scores share a place
    positive = truth[known]
    positives = np.bincount(place, positive)
    reached = np.bincount(place).cumsum()
    precision = positives.cumsum() / reached
    value = precision @ positives / positives.sum()

    def from_here_on(values: np.ndarray) -> np.ndarray:
        return values[::-1].cumsum()[::-1][place]

    # An image counts for its own precision, and alters that of each positive at its place or below.
    own = positive * (precision[place] - value)
    on_others = positive * from_here_on(positives / reached) - from_here_on(positives * precision / reached)
    credits = np.full(len(truth), value)
    credits[known] += len(truth) * (own + on_others) / positives.sum()
    return credits


def r2_credits(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the credits (N,) for the share of the variance of `truth` that `values` explain; 0 if there is none."""
    errors, deviations = (values - truth) ** 2, (truth - truth.mean()) ** 2
    if not np.ptp(truth):
        return np.zeros(len(truth))
    unexplained = errors.mean() / deviations.mean()
    return 1 - unexplained - (errors - unexplained * deviations) / deviations.mean()
