"""This module finds nearest neighbours by cosine, in bounded memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.convolution.pointwise import products

BLOCK = 2**24  # similarities held at once


def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and the rows of each query's `k` nearest in `bank`, best first. Both are (queries, k)."""
    scale = 1 / bank.norm(dim=1).clamp(min=1e-12)  # in place of a normalised copy of the bank
    found = [
        products(bank, F.normalize(block)).T.mul_(scale).topk(min(k, len(bank)))
        for block in queries.split(max(16, BLOCK // len(bank)))
    ]
    return torch.cat([block.values for block in found]), torch.cat([block.indices for block in found])


def recall_at(features: Tensor, labels: Tensor, units: Tensor, ks: tuple[int, ...] = (1, 2, 4, 8)) -> dict[str, float]:
    """Return, for each k, the fraction of images with one of their own class among their k nearest.

    Rows of one unit, such as a group or a set of copies, never find each other.
    """
    unit = F.normalize(features)  # (N, d)
    blocks = []
    for rows in torch.arange(len(unit)).split(max(16, BLOCK // len(unit))):
        others = units[rows, None] != units  # (B, N)
        relevant = others & (labels[rows, None] == labels)
        cosines = products(unit, unit[rows]).T.masked_fill_(~others, -2)  # (B, N)
        found = cosines.topk(min(max(ks), len(unit))).indices  # (B, k)
        blocks.append(relevant.gather(1, found)[relevant.any(1)])  # an image with nothing to find is no query
    hits = torch.cat(blocks)  # (queries, k)
    return {str(k): hits[:, :k].any(1).double().mean().item() for k in ks if len(hits)}


def neighbours_for(labels: Tensor) -> int:
    """Return the default k: 200, or half the mean class size if that is less. A wider vote favours large classes."""
    return max(1, min(200, len(labels) // len(labels.unique()) // 2))


def knn_predict(
    bank: Tensor, labels: Tensor, queries: Tensor, k: int | None = None, temperature: float = 0.1
) -> Tensor:
    """Return each query's class. Its `k` nearest in `bank` vote with the weight exp(cosine / temperature)."""
    cosines, rows = nearest(queries, bank, k or neighbours_for(labels))
    votes = cosines.new_zeros(len(queries), int(labels.max()) + 1)
    return votes.scatter_add_(1, labels[rows], ((cosines - 1) / temperature).exp()).argmax(1)
