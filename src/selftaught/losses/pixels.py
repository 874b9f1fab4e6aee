"""Losses on pixels. Each gives one value for each image, so that a method can take it where it encodes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.losses.vectors import unit, widen


def standardise(patches: Tensor) -> Tensor:
    """Zero mean and unit variance along the last axis."""
    patches = widen(patches)
    return (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6).sqrt()


def squared_error(prediction: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    errors = (widen(prediction) - widen(target)).square()
    return (
        _mean(errors) if weights is None else _mean(errors * weights) / _mean(weights.to(errors.dtype)).clamp(min=1e-6)
    )


def psnr(prediction: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """In decibels, of the whole batch's error."""
    return -10 * squared_error(prediction.clamp(0, 1), target, weights).mean().clamp(min=1e-10).log10()


def rebalanced_bins(logits: Tensor, bins: Tensor, shares: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy to `shares` (N, k, H, W) of `bins`, nearest first. Each pixel weighs as its nearest bin does."""
    return -_mean((widen(logits).log_softmax(1).gather(1, bins) * shares).sum(1) * weights[bins[:, 0]])


def balanced_edges(logits: Tensor, edges: Tensor) -> Tensor:
    """Binary cross-entropy in which an image's few edge pixels weigh as much as its others."""
    logits, share = widen(logits), widen(edges).mean((1, 2, 3), keepdim=True)
    return _mean((1 - share) / share.clamp(min=0.01) * edges * F.softplus(-logits) + (1 - edges) * F.softplus(logits))


def scale_invariant(log_depth: Tensor, true_log_depth: Tensor) -> Tensor:
    """The variance of the error, since one image cannot tell its own scale."""
    return (widen(log_depth) - widen(true_log_depth)).flatten(1).var(1, correction=0)


def normal_error(normals: Tensor, true_normals: Tensor) -> Tensor:
    """One minus the cosine, for directions along the second axis."""
    return 1 - _mean((unit(normals.movedim(1, -1)) * unit(true_normals.movedim(1, -1))).sum(-1))


def gaussian_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    """From the standard normal, summed over dimensions."""
    mean, log_variance = widen(mean), widen(log_variance)
    return (mean**2 + log_variance.exp() - 1 - log_variance).sum(1) / 2


def taken_for(real: bool, scores: Tensor) -> Tensor:
    """-log D for scores that should pass as real, and -log(1 - D) for those that should not."""
    return F.softplus(-widen(scores) if real else widen(scores))


def sliced_distance(a: Tensor, b: Tensor, directions: Tensor) -> Tensor:
    """The mean Wasserstein distance between two equally large sets of images, along `directions` (count, values)."""
    a, b = ((widen(x).flatten(1) @ unit(directions).T).sort(0).values for x in (a, b))
    return torch.dist(a, b, p=1) / a.numel()


def _mean(x: Tensor) -> Tensor:
    return x.flatten(1).mean(1)
