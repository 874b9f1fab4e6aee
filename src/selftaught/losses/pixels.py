"""Losses on pixels. Each gives one value for each image, so that a method can take it where it encodes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.losses.vectors import unit, widen


def standardise(patches: Tensor) -> Tensor:
    """Give patches zero mean and unit variance along the last axis."""
    patches = widen(patches)
    return (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6).sqrt()


def squared_error(prediction: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return each image's mean squared error, weighted by `weights` if they are given."""
    errors = (widen(prediction) - widen(target)).square()
    if weights is None:
        return _mean(errors)
    return _mean(errors * weights) / _mean(weights.to(errors.dtype)).clamp(min=1e-6)


def psnr(prediction: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the whole batch's peak signal-to-noise ratio, in decibels, for values from 0 to 1."""
    return -10 * squared_error(prediction.clamp(0, 1), target, weights).mean().clamp(min=1e-10).log10()


def rebalanced_bins(logits: Tensor, bins: Tensor, shares: Tensor, weights: Tensor) -> Tensor:
    """Return the cross-entropy to `shares` (N, k, H, W) of `bins`. A pixel has the weight of its first, nearest bin."""
    log_probabilities = widen(logits).log_softmax(1).gather(1, bins)  # (N, k, H, W)
    return -_mean((log_probabilities * shares).sum(1) * weights[bins[:, 0]])


def balanced_edges(logits: Tensor, edges: Tensor) -> Tensor:
    """Return a binary cross-entropy in which an image's few edge pixels weigh as much as its others."""
    logits = widen(logits)
    share = widen(edges).mean((1, 2, 3), keepdim=True)
    return _mean((1 - share) / share.clamp(min=0.01) * edges * F.softplus(-logits) + (1 - edges) * F.softplus(logits))


def scale_invariant(log_depth: Tensor, true_log_depth: Tensor) -> Tensor:
    """Return the variance of the error in log depth, since one image cannot tell its own scale."""
    return (widen(log_depth) - widen(true_log_depth)).flatten(1).var(1, correction=0)


def normal_error(normals: Tensor, true_normals: Tensor) -> Tensor:
    """Return one minus the mean cosine, for directions along the second axis."""
    return 1 - _mean((unit(normals.movedim(1, -1)) * unit(true_normals.movedim(1, -1))).sum(-1))


def gaussian_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    """Return a diagonal Gaussian's KL divergence from the standard normal, summed over dimensions."""
    mean, log_variance = widen(mean), widen(log_variance)
    return (mean**2 + log_variance.exp() - 1 - log_variance).sum(1) / 2


def taken_for(real: bool, scores: Tensor) -> Tensor:
    """Return a critic's binary cross-entropy on logits: -log D if the target is `real`, or else -log(1 - D)."""
    return F.softplus(-widen(scores) if real else widen(scores))


def sliced_distance(a: Tensor, b: Tensor, directions: Tensor) -> Tensor:
    """Return the mean Wasserstein distance of two equally large sets of images along `directions` (k, values)."""
    a, b = ((widen(x).flatten(1) @ unit(directions).T).sort(0).values for x in (a, b))
    return torch.dist(a, b, p=1) / a.numel()


def _mean(x: Tensor) -> Tensor:
    return x.flatten(1).mean(1)
