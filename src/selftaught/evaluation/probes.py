"""This module fits linear classifiers to frozen features. Each picks its penalty from the training rows alone."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.convolution.pointwise import products
from selftaught.data.files import sample_rows
from selftaught.evaluation.splits import assign_folds
from selftaught.losses.vectors import principal_axes

PENALTIES = (10.0, 1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)  # on the mean loss, for standardised features
FOLDS = 5
SCORES = 2**20  # left-out rows times classes, at most, that choose the ridge penalty


class Probe(NamedTuple):
    """A probe is a fitted linear layer. Calling it maps features (N, d) to logits, or to a regression's values."""

    weight: Tensor  # (classes, d)
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def fit_logistic(features: Tensor, labels: Tensor, classes: int, units: np.ndarray | None = None) -> Probe:
    """Fit multinomial logistic regression, with the penalty that gives the least loss on held-out rows.

    Rows with the same number in `units` are held out together.
    """
    mean = features.mean(0)
    deviation = features.std(0, correction=0)
    deviation = deviation + 0.1 * deviation.mean() + 1e-12  # so that nearly dead features are not blown up
    x = (features - mean) / deviation
    # Along the principal axes each weight's curvature is roughly known, which L-BFGS then need not learn.
    variances, axes = principal_axes(x)
    x = torch.cat([products(x, axes.T), x.new_ones(len(x), 1)], dim=1)  # (N, axes + 1)
    targets = F.one_hot(labels, classes).to(x.dtype)  # (N, classes)

    fold = torch.from_numpy(assign_folds(labels.numpy(), np.arange(len(x)) if units is None else units, FOLDS))
    used = [number for number in range(FOLDS) if (fold == number).any()][: 1 if len(x) > 2500 else FOLDS]
    splits = [(_solver(x[fold != number], targets[fold != number], variances), fold == number) for number in used]
    weights = [x.new_zeros(x.shape[1], classes)] * max(1, len(splits))
    best = torch.inf, 1.0, weights[0]
    for penalty in PENALTIES if splits else ():
        weights = [solve(penalty, w) for (solve, _), w in zip(splits, weights, strict=True)]
        loss = sum(
            F.cross_entropy(x[held] @ w, labels[held], reduction="sum").item()
            for (_, held), w in zip(splits, weights, strict=True)
        )
        if loss > best[0]:
            break
        best = loss, penalty, weights[0]
    solution = _solver(x, targets, variances)(best[1], best[2])
    weight = (axes @ solution[:-1]).T / deviation
    return Probe(weight, solution[-1] - weight @ mean)


def _solver(x: Tensor, targets: Tensor, variances: Tensor) -> Callable[[float, Tensor], Tensor]:
    """Return a function that fits weights from a penalty and a start. Rows go last, since short last axes are slow."""
    return partial(_minimise, x, x.T.contiguous(), targets.T.contiguous(), variances)


def _minimise(x: Tensor, columns: Tensor, targets: Tensor, variances: Tensor, penalty: float, start: Tensor) -> Tensor:
    """Minimise mean cross-entropy plus penalty * |weights|^2 / 2. The last column of `x` is the constant, left free."""
    penalties = F.pad(torch.full_like(variances, penalty), (0, 1))[:, None]
    scale = (0.1 * F.pad(variances, (0, 1), value=1)[:, None] + penalties).rsqrt()
    point = start / scale
    search = torch.optim.LBFGS(
        [point], max_iter=100, history_size=10, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        weights = point * scale
        log_p = products(x, weights.T).T.log_softmax(0)
        point.grad = (penalties * weights + products(columns, log_p.exp() - targets) / len(x)) * scale
        return (penalties * weights**2).sum() / 2 - (log_p * targets).sum() / len(x)

    search.step(evaluate)
    return point * scale


def fit_ridge(features: Tensor, labels: Tensor, classes: int) -> Probe:
    """Fit least squares to one-hot targets, with each class weighing the same. This suits few labels.

    Leave-one-out predictions come in closed form. They pick the penalty, and scale the scores into calibrated logits.
    """
    counts = labels.bincount(minlength=classes)
    share = (1 / counts[labels].double() / (counts > 0).sum())[:, None]  # (N, 1), summing to 1
    prior = (counts > 0).double() / (counts > 0).sum()  # (classes,)
    mean = (share * features).sum(0)
    x = features - mean  # (N, d), in fp64
    variances, axes = _weighted_axes(x * share.sqrt())  # (axes,) and (d, axes)
    covariance = x.new_zeros(classes, x.shape[1]).index_add_(0, labels, share * x) @ axes  # (classes, axes)

    rows = (counts[labels] > 1).nonzero()[:, 0]  # a class's only image tells nothing when it is left out
    rows = rows[sample_rows(len(rows), max(256, SCORES // classes))].sort().values
    along = x[rows] @ axes  # (rows, axes)
    targets = F.one_hot(labels[rows], classes).double()  # (rows, classes)

    def left_out(penalty: Tensor) -> Tensor:
        shrunk = along / (variances + penalty)
        residuals = targets - prior - shrunk @ covariance.T
        leverage = share[rows] * (1 + (shrunk * along).sum(1, keepdim=True))  # (rows, 1)
        return targets - residuals / (1 - leverage).clamp(min=1e-12)

    penalties = (variances.sum() + 1e-30) * torch.logspace(-5, -0.5, 10, dtype=torch.double)
    penalty = penalties[-3]
    sharpness = torch.tensor(4.0)
    if len(rows):
        scales = torch.logspace(0, 1.6, 17, dtype=torch.double)
        losses = torch.stack([_losses(left_out(p), labels[rows], share[rows], scales) for p in penalties])
        row, column = divmod(int(losses.argmin()), len(scales))
        penalty = penalties[row]
        sharpness = scales[column]
    weight = covariance / (variances + penalty) @ axes.T  # (classes, d)
    return Probe((sharpness * weight).float(), (sharpness * (prior - weight @ mean)).float())


def _weighted_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared singular values of `x` (N, d) and its axes (d, axes), by the quicker way for its shape."""
    if len(x) > x.shape[1]:
        variances, axes = torch.linalg.eigh(x.T @ x)
        return variances.clamp(min=0), axes
    _, singular, vh = torch.linalg.svd(x, full_matrices=False)
    return singular**2, vh.T


def _losses(scores: Tensor, labels: Tensor, share: Tensor, scales: Tensor) -> Tensor:
    return torch.stack([F.cross_entropy(scale * scores, labels, reduction="none") @ share[:, 0] for scale in scales])


def regress(features: Tensor, targets: Tensor) -> Probe:
    """Fit ridge regression with a mild, fixed penalty, as a starting point for training."""
    mean = features.mean(0)
    variances, axes = principal_axes(features - mean)
    covariance = (targets - targets.mean(0)).T @ (features - mean) @ axes / len(features)
    weight = covariance / (variances + 1e-3 * variances.sum() + 1e-12) @ axes.T
    return Probe(weight, targets.mean(0) - weight @ mean)
