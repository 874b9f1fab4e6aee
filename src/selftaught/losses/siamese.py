"""Losses without negatives. Each takes two views of a batch, as (batch, width)."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.losses.vectors import unit, widen


def across_views(loss: Callable[[Tensor, Tensor], Tensor], views: Tensor, targets: Tensor | Sequence[Tensor]) -> Tensor:
    """Average `loss` over each view and each target from another view. Target i must come from view i."""
    pairs = [loss(view, target) for i, view in enumerate(views) for j, target in enumerate(targets) if i != j]
    return torch.stack(pairs).mean()


def negative_cosine(prediction: Tensor, target: Tensor) -> Tensor:
    """Return minus the mean cosine between matching rows."""
    return -(unit(prediction) * unit(target)).sum(1).mean()


def soft_cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Return the mean cross-entropy of logits against target distributions."""
    return F.cross_entropy(widen(logits), widen(probabilities))


def masked_cross_entropy(logits: Tensor, probabilities: Tensor, hidden: Tensor) -> Tensor:
    """Average the cross-entropy over each image's `hidden` (places, batch) patches, and then over the images."""
    each = -(widen(probabilities) * widen(logits).log_softmax(2)).sum(2)
    return ((each * hidden).sum(0) / hidden.sum(0).clamp(min=1)).mean()


def sinkhorn(scores: Tensor, epsilon: float | Tensor, present: Tensor, rounds: int = 3) -> Tensor:
    """Assign rows softly to columns, such that the `present` rows use each column about equally."""
    codes = widen(scores) / epsilon
    absent = torch.where(present, 0, -torch.inf)[:, None]
    for _ in range(rounds):  # in logarithms, so that nothing overflows
        codes = (codes - (codes + absent).logsumexp(0)).log_softmax(1)
    return codes.exp()


def barlow_twins(a: Tensor, b: Tensor, redundancy: float) -> Tensor:
    """The two views' cross-correlation should be the identity."""
    a, b = (F.batch_norm(widen(z), None, None, training=True) for z in (a, b))
    diagonal, off_diagonal = _diagonal_and_rest(a, b, len(a))
    return (1 - diagonal).square().sum() + redundancy * off_diagonal


def vicreg(a: Tensor, b: Tensor, invariance: float, variance: float, covariance: float) -> Tensor:
    """The views should be equal, with a deviation of at least 1 in each dimension, and no covariance."""
    a, b = widen(a), widen(b)
    loss = invariance * F.mse_loss(a, b)
    for z in (a - a.mean(0), b - b.mean(0)):
        diagonal, off_diagonal = _diagonal_and_rest(z, z, len(z) - 1)
        loss = loss + variance / 2 * (1 - (diagonal + 1e-4).sqrt()).relu().mean()
        loss = loss + covariance * off_diagonal / z.shape[1]
    return loss


def _diagonal_and_rest(a: Tensor, b: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Return the diagonal of a^T b / divisor, and the sum of its other entries' squares."""
    diagonal = (a * b).sum(0) / divisor
    # The same sum of squares comes from the batch's Gram matrices, which are far smaller than a wide head's.
    squares = ((a @ a.T) * (b @ b.T)).sum() if 2 * len(a) < a.shape[1] else (a.T @ b).square().sum()
    return diagonal, squares / divisor**2 - diagonal.square().sum()
