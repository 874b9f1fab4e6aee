"""A linear head from few labels and many unlabelled images.

A probe's answers are smoothed over the graph of nearest neighbours, and one head is fitted to all the smoothed answers.
So new images need no graph.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.evaluation import Probe
from selftaught.evaluation.knn import nearest
from selftaught.features.regression import fit_values
from selftaught.features.ridge import PENALTY, Ridge, class_weights

NEIGHBOURS = 10
ROUNDS = 15  # of smoothing
SMOOTHING = 0.8  # the share of an image's answer that comes from its neighbours
FEATURE_SMOOTHING = 0.4  # the same, of its features
SHARPNESS = 8  # turns least-squares scores into logits
POOL_WEIGHT = 3  # of all unlabelled images together, against all labels together
TRUST = 15  # a voter's weight goes with its leave-one-out error to the minus this power
ENOUGH = 50  # labels a class at which the plain probe counts as much as the spread head


class Graph:
    """The images of a pool, linked to their nearest neighbours once for each voter."""

    def __init__(self, features: Tensor, voters: list[int]) -> None:
        self.voters = [F.normalize(part) for part in features.split(voters, dim=1)]  # each (N, its width)
        self.links = list(map(_links, self.voters))
        self.features = features
        self.smoothers: dict[bytes, Probe] = {}  # by the rows that they leave out

    def head(self, rows: Tensor, targets: Tensor, classes: int, absent: Tensor) -> Probe:
        """Fit a head on the joined features, from the `targets` of these `rows`. The `absent` rows play no part."""
        truth = F.one_hot(targets, classes).float()
        weights = class_weights(targets)
        shares = self._shares(rows, truth, weights)
        features = torch.cat([voter * share.sqrt() for voter, share in zip(self.voters, shares, strict=True)], dim=1)
        probe = Ridge(features[rows], truth, weights).probe

        first = (SHARPNESS * probe(features)).softmax(1)  # (N, classes)
        first[rows] = 3 * truth
        answers = first.index_fill_(0, absent, 0)
        for _ in range(ROUNDS):
            around = torch.stack([links @ answers for links in self.links], dim=2) @ shares
            answers = torch.lerp(first, around, SMOOTHING).index_fill_(0, absent, 0)

        best = F.normalize(answers, p=1).topk(2)
        guesses = best.indices[:, 0].index_copy(0, rows, targets)
        margins = (best.values[:, 0] - best.values[:, 1]).index_fill_(0, rows, 0)
        # Each class gets the same weight in all, so a rare one is not swamped.
        balanced = margins / torch.zeros(classes).index_add_(0, guesses, margins).clamp(min=1)[guesses]
        pool = min(POOL_WEIGHT * len(rows), float((margins > 0).sum()))  # no guess counts for more than a label
        all_weights = (pool * F.normalize(balanced, p=1, dim=0)).index_copy_(0, rows, weights)
        spread = Ridge(features, F.one_hot(guesses, classes).float(), all_weights, PENALTY).probe

        plain = len(rows) / (len(rows) + ENOUGH * classes)
        scales = torch.cat(
            [(len(shares) * s).sqrt().expand(v.shape[1]) for v, s in zip(self.voters, shares, strict=True)]
        )
        return Probe(
            torch.lerp(spread.weight, probe.weight, plain) * scales, torch.lerp(spread.bias, probe.bias, plain)
        )

    def head_for_values(self, rows: Tensor, values: Tensor, absent: Tensor) -> Probe:
        """Fit a head to the `values` (rows, columns) of these `rows`, on features drawn towards their neighbours'.

        Smoothing the answers, as `head` does, would shrink numbers towards their mean.
        """
        is_unlabelled = torch.ones(len(self.features)).index_fill_(0, torch.cat([rows, absent]), 0)
        if (key := is_unlabelled.numpy().tobytes()) not in self.smoothers:
            self.smoothers[key] = self._smoother(is_unlabelled)
        smoother = self.smoothers[key]
        probe = fit_values(smoother(self.features[rows]), values)
        return Probe(probe.weight @ smoother.weight, probe(smoother.bias))

    def _smoother(self, weights: Tensor) -> Probe:
        """Return the linear map that best moves the features of the weighted rows to their mean over the graph."""
        links = sum(self.links[1:], self.links[0])
        degrees = (links @ torch.ones(len(weights), 1)).clamp(min=1e-9)
        smooth = self.features
        for _ in range(ROUNDS // 3):
            smooth = torch.lerp(self.features, links @ smooth / degrees, FEATURE_SMOOTHING)
        # The move is fitted, and not the place, so that without unlabelled images the features stay as they are.
        move = Ridge(self.features, smooth - self.features, weights).probe
        return Probe(move.weight + torch.eye(len(move.weight)), move.bias)

    def _shares(self, rows: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
        """Weigh the voters by how well each predicts the labels. Few labels cannot choose, so none is dropped."""
        errors = []
        for voter in self.voters:
            guesses = Ridge(voter[rows], truth, weights).left_out(voter[rows])
            errors.append((guesses - truth).square().sum(1) @ weights)
        return (-TRUST * torch.stack(errors).clamp(min=1e-12).log()).softmax(0)


def _links(features: Tensor) -> Tensor:
    """Return the symmetric, normalised adjacency (N, N) of each row to its nearest neighbours, as a sparse matrix."""
    cosines, columns = nearest(features, features, NEIGHBOURS + 1)
    rows = torch.arange(len(features))[:, None].expand_as(columns)
    strengths = (cosines.clamp(min=0) ** 3 * (rows != columns)).flatten().repeat(2)
    pairs = torch.stack([rows.flatten(), columns.flatten()])
    pairs = torch.cat([pairs, pairs.flip(0)], dim=1)  # (2, links), both ways
    degrees = torch.zeros(len(features)).index_add_(0, pairs[0], strengths).clamp(min=1e-9)
    values = strengths * degrees[pairs].prod(0).rsqrt()
    return torch.sparse_coo_tensor(pairs, values, (len(features),) * 2, check_invariants=False).coalesce()
