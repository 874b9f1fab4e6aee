"""Losses that pull views of one image together and push other images away. `z` is (views, batch, width)."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.losses.vectors import mean_by_blocks, unit, widen

Similarity = Literal["cosine", "euclidean", "dot"]
Rule = Callable[[Tensor, Tensor], Tensor]


def contrast(z: Tensor, rule: Rule, similarity: Similarity = "cosine", targets: Tensor | None = None) -> Tensor:
    """Return the mean of `rule` over the views in `z`, each compared with all of `targets`, which default to `z`.

    A rule takes each view's similarities to its partners (N, views - 1) and to other images (N, M), and returns one
    loss for each view. A similarity of minus infinity marks a place that holds no negative.
    """
    views, batch, _ = z.shape
    scale = unit if similarity == "cosine" else widen
    anchors, others = (scale(x).flatten(0, 1) for x in (z, z if targets is None else targets))
    places = torch.arange(len(anchors), device=z.device)
    same_image = (places[:, None] + batch * places[:views]) % len(anchors)  # itself, then its partners

    def losses(rows: slice) -> Tensor:
        scores = anchors[rows] @ others.T
        if similarity == "euclidean":  # minus half the squared distance: on unit vectors, the cosine less 1
            scores = scores - (anchors[rows].square().sum(1, keepdim=True) + others.square().sum(1)) / 2
        return rule(scores.gather(1, same_image[rows, 1:]), scores.scatter(1, same_image[rows], -torch.inf))

    return mean_by_blocks(losses, len(anchors), len(others))


def nt_xent(positive: Tensor, negative: Tensor, temperature: float) -> Tensor:
    """Each view picks its partner from all other views."""
    return _log_total(positive / temperature, negative / temperature) - positive.mean(1) / temperature


def nt_logistic(positive: Tensor, negative: Tensor, temperature: float) -> Tensor:
    """Each pair is classified on its own. The negatives together weigh as much as the positives."""
    return F.softplus(-positive / temperature).mean(1) + _mean_over(F.softplus(negative / temperature), negative)


def triplet(positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """A partner must be nearer than each negative, by the margin."""
    return _mean_over((negative[:, :, None] - positive[:, None] + margin).relu().mean(2), negative)


def invariant_spread(positive: Tensor, negative: Tensor, temperature: float) -> Tensor:
    """A view must be recognised as its partner (invariance), and as none of the other images (spreading)."""
    total = _log_total(positive / temperature, negative / temperature)
    mistaken = (negative / temperature - total[:, None]).exp().clamp(max=1 - 1e-7)
    return total - positive.mean(1) / temperature - (-mistaken).log1p().sum(1)


def semi_hard(positive: Tensor, negative: Tensor) -> Tensor:
    """Return (N, 1): the nearest negative that lies beyond the partners, or the furthest if none does."""
    beyond = negative.masked_fill(negative >= positive.mean(1, keepdim=True), -torch.inf).amax(1, keepdim=True)
    furthest = negative.masked_fill(negative.isinf(), torch.inf).amin(1, keepdim=True)
    return torch.where(beyond.isinf(), furthest, beyond)


def multiview_nce(z: Tensor, temperature: float) -> Tensor:
    """Each view picks its own image from the batch, where an image stands for the sum of its other views."""
    z = unit(z)
    targets = unit(z.sum(0) - z, floor=0.1)  # views that cancel out give no direction

    def losses(rows: slice) -> Tensor:
        logits = z[:, rows] @ targets.mT / temperature  # (views, rows, batch)
        return (logits.logsumexp(2) - logits.diagonal(rows.start, 1, 2)).mean(0)

    return mean_by_blocks(losses, z.shape[1], z.shape[0] * z.shape[1])


def _log_total(positive: Tensor, negative: Tensor) -> Tensor:
    return torch.logaddexp(positive.logsumexp(1), negative.logsumexp(1))


def _mean_over(values: Tensor, negative: Tensor) -> Tensor:
    return values.sum(1) / negative.isfinite().sum(1)
