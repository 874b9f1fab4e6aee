"""Ridge regression on columns of values in any unit, some of which may not be known."""

import torch
from torch import Tensor

from selftaught.evaluation import Probe
from selftaught.losses.vectors import principal_axes

PENALTIES = torch.logspace(-5, 0.5, 12, dtype=torch.double)  # on the mean loss, as shares of the features' variance


def fit_values(features: Tensor, values: Tensor) -> Probe:
    """Fit each column of `values` (N, columns) to the rows where it is not NaN.

    Each gets the penalty with the least leave-one-out error. Columns that are known in the same rows share the work.
    """
    weight = torch.zeros(values.shape[1], features.shape[1])
    bias = torch.zeros(values.shape[1])
    patterns, pattern_of = (~values.isnan()).unique(dim=1, return_inverse=True)  # (N, patterns) and (columns,)
    for number, known in enumerate(patterns.T):
        if known.any():
            columns = pattern_of == number
            weight[columns], bias[columns] = _fit(features[known].double(), values[known][:, columns].double())
    return Probe(weight, bias)


def _fit(features: Tensor, values: Tensor) -> Probe:
    centre, mean = features.mean(0), values.mean(0)
    variances, axes = principal_axes(features - centre)
    along = (features - centre) @ axes  # (N, axes)
    covariance = along.T @ (values - mean) / len(values)  # (axes, columns)
    penalties = PENALTIES * (variances.sum() + 1e-30)

    def left_out_error(penalty: Tensor) -> Tensor:
        shrunk = along / (variances + penalty)
        leverage = (1 + (shrunk * along).sum(1, keepdim=True)) / len(values)
        return ((values - mean - shrunk @ covariance) / (1 - leverage).clamp(min=1e-12)).square().sum(0)

    best = penalties[torch.stack(list(map(left_out_error, penalties))).argmin(0)]  # (columns,)
    weight = (axes @ (covariance / (variances[:, None] + best))).T
    return Probe(weight.float(), (mean - weight @ centre).float())
