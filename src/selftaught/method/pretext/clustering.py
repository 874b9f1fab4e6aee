"""Grouping features: whitening and k-means, on the features' own device."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.losses.vectors import principal_axes, unit
from selftaught.views import Dice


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


class RunningKMeans(nn.Module):
    """This spherical k-means follows a stream of vectors, and remembers about `memory` of them for each cluster.

    Called on vectors, it classifies them by their cosines to the centres, over `temperature`.
    """

    sums: Tensor
    sizes: Tensor

    def __init__(self, width: int, count: int, memory: int, temperature: float) -> None:
        super().__init__()
        self.memory, self.temperature = memory, temperature
        self.register_buffer("sums", unit(torch.randn(count, width)))
        self.register_buffer("sizes", torch.zeros(count))

    def forward(self, z: Tensor) -> Tensor:
        return unit(z) @ unit(self.sums).T / self.temperature

    def update(self, z: Tensor, dice: Dice) -> None:
        """Add vectors (N, width) to their nearest clusters. A nearly empty one starts again from one of them."""
        z, count = unit(z), len(self.sizes)
        members = (self(z).argmax(1) == torch.arange(count, device=z.device)[:, None]).float()  # (count, N)
        kept = math.exp(-len(z) / (self.memory * count))
        sums, sizes = kept * self.sums + members @ z, kept * self.sizes + members.sum(1)
        empty = sizes < self.memory / 8
        fresh = z[dice.bits(count)[0] % len(z)]
        self.sums.copy_(torch.where(empty[:, None], fresh * self.memory / 4, sums))
        self.sizes.copy_(torch.where(empty, self.memory / 4, sizes))
