"""Losses that look each query up among stored or given vectors. Queries and keys are (batch, width)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.losses.vectors import mean_by_blocks, unit


def info_nce(
    queries: Tensor, keys: Tensor, index: Tensor, negatives: Tensor, owners: Tensor, temperature: float
) -> Tensor:
    """Each query picks its key over the `negatives`, less those whose owner is its own image, `index`."""
    queries = unit(queries) / temperature
    keys, negatives = unit(keys), unit(negatives)
    positive = (queries * keys).sum(1, keepdim=True)

    def losses(rows: slice) -> Tensor:
        negative = (queries[rows] @ negatives.T).masked_fill(index[rows, None] == owners, -torch.inf)
        return torch.cat([positive[rows], negative], dim=1).logsumexp(1) - positive[rows, 0]

    return mean_by_blocks(losses, len(queries), len(negatives))


def noise_contrastive(
    queries: Tensor, keys: Tensor, noise: Tensor, images: int, log_z: Tensor, temperature: float
) -> Tensor:
    """NCE: tell a query's key from `noise`, drawn evenly from the `images`, with P = exp(cosine / T) / Z."""
    queries = unit(queries) / temperature
    keys, noise = unit(keys), unit(noise)
    offset = log_z + math.log(len(noise) / images)  # so that a score less this is the log odds of data against noise

    def losses(rows: slice) -> Tensor:
        odds = (queries[rows] * keys[rows]).sum(1) - offset
        return F.softplus(-odds) + F.softplus(queries[rows] @ noise.T - offset).sum(1)

    return mean_by_blocks(losses, len(queries), len(noise))


@torch.no_grad()
def log_partition(queries: Tensor, noise: Tensor, images: int, temperature: float) -> Tensor:
    """Estimate log Z from `noise`, where Z is the sum of exp(cosine / T) over all the images."""
    scores = unit(queries[:256]) @ unit(noise).T / temperature
    return scores.flatten().logsumexp(0) + math.log(images / scores.numel())
