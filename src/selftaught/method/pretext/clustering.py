"""Grouping features: whitening and k-means, on the features' own device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.losses.vectors import principal_axes


def whiten(features: Tensor, width: int) -> Tensor:
    """Project features onto their first `width` principal axes, at equal variance, and return unit vectors."""
    x = features - features.mean(0)
    variances, axes = (part[..., : min(width, len(x) - 1)] for part in principal_axes(x))
    return F.normalize(x @ (axes * (variances + 1e-6 * variances[0] + 1e-30).rsqrt()))


def k_means(x: Tensor, count: int, rng: np.random.Generator, rounds: int = 20) -> Tensor:
    """Return each row's cluster, of `count`. An empty cluster starts again from a random row."""

    def random_rows() -> Tensor:
        return x[rng.choice(len(x), count, replace=count > len(x))]

    centres = random_rows()
    for _ in range(rounds):
        bias = -centres.square().sum(1) / 2
        labels = torch.cat([F.linear(block, centres, bias).argmax(1) for block in x.split(max(1, 2**22 // count))])
        sizes = labels.bincount(minlength=count)[:, None]
        centres = torch.where(sizes > 0, torch.zeros_like(centres).index_add_(0, labels, x) / sizes, random_rows())
    return labels
