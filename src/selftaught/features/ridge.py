"""Weighted ridge regression on unit vectors, with leave-one-out predictions in closed form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.evaluation import Probe

PENALTY = 0.3
CONSTANT = 3.0  # the value of the feature that gives the bias; so large that the penalty hardly holds it back


class Ridge:
    """The linear map from `features` (N, width) to `targets` (N, outputs) that least squares gives."""

    def __init__(self, features: Tensor, targets: Tensor, weights: Tensor, penalty: float = PENALTY) -> None:
        self.rows = F.pad(features, (0, 1), value=CONSTANT)  # (N, width + 1)
        self.targets = targets
        self.weighted = self.rows * weights[:, None]
        gram = (self.weighted.T @ self.rows).double() + penalty * torch.eye(self.rows.shape[1])
        self.factor = torch.linalg.cholesky(gram)
        self.solution = self._solve(self.weighted.T @ targets)  # (width + 1, outputs)

    @property
    def probe(self) -> Probe:
        return Probe(self.solution[:-1].T, CONSTANT * self.solution[-1])

    def left_out(self, queries: Tensor) -> Tensor:
        """Predict each of `queries` (N, width) by the regression that lacks the training row of the same number."""
        influence = self._solve(self.weighted.T).T  # (N, width + 1): of each row's target on the solution
        leverage = (influence * self.rows).sum(1, keepdim=True)
        errors = (self.targets - self.rows @ self.solution) / (1 - leverage).clamp(min=1e-6)
        queries = F.pad(queries, (0, 1), value=CONSTANT)
        return queries @ self.solution - (influence * queries).sum(1, keepdim=True) * errors

    def _solve(self, right: Tensor) -> Tensor:
        return torch.cholesky_solve(right.double(), self.factor).float()


def class_weights(targets: Tensor) -> Tensor:
    """Return a weight for each label, with a mean of 1, under which every class that is present weighs the same."""
    weights = 1 / targets.bincount()[targets]
    return weights / weights.mean()
