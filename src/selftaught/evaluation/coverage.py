"""This module chooses a few images that stand for many."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import sample_rows

CLUSTERED = 50_000  # rows at most; a sample this large has the same clusters
BY_CLUSTERS = 16  # labels, before which a model's doubts say little
WEIGHED = 1024  # images that stand for the pool in one round of choices
ROUND = 32
POWER = 2  # of the cosine, in how far one image stands for another
COPY = 0.999  # the likeness from which an image is not worth labelling again


def representatives(features: Tensor, count: int, seed: int = 0, labelled: Tensor | None = None) -> np.ndarray:
    """Return the row nearest the centre of each of `count` k-means clusters, the largest cluster first.

    With the features of images `labelled` already, there are that many more clusters, and theirs are passed over.
    """
    from sklearn.cluster import KMeans

    clusters = count + (0 if labelled is None else len(labelled))
    rows = sample_rows(len(features), max(CLUSTERED, clusters))
    unit, first = np.unique(F.normalize(features[rows]).numpy(), axis=0, return_index=True)  # copies count once
    means = KMeans(min(clusters, len(unit)), n_init=1, random_state=seed).fit(unit)
    distances = torch.from_numpy(unit - means.cluster_centers_[means.labels_]).norm(dim=1).numpy()
    by_distance = distances.argsort(kind="stable")
    cluster, nearest, sizes = np.unique(means.labels_[by_distance], return_index=True, return_counts=True)
    if labelled is not None:
        free = ~np.isin(cluster, means.predict(F.normalize(labelled).numpy()))
        nearest, sizes = nearest[free], sizes[free]
    largest = np.argsort(-sizes, kind="stable")[:count]
    return rows[first[by_distance[nearest[largest]]]]


def worth_labelling(
    features: Tensor, free: np.ndarray, count: int, labelled: Tensor, uncertainty: Tensor | None, seed: int = 0
) -> np.ndarray:
    """Return up to `count` of the `free` rows: by clusters at first, then by uncertainty and coverage together.

    `features` (N, width) are centred unit vectors, as are those of the images `labelled` so far. `uncertainty` (N,) is
    a model's, on any scale from zero, or None without a model. Each choice covers the most uncertainty that is left
    (Bae, Oliveira and Sutherland, "Uncertainty Herding", 2025).
    """
    rng = np.random.default_rng(seed)
    if uncertainty is None or len(labelled) < BY_CLUSTERS:
        rows = rng.permutation(free)[: max(WEIGHED, 20 * count)]
        known = labelled[sample_rows(len(labelled), WEIGHED // 8)] if len(labelled) else None
        return rows[representatives(features[rows], count, seed, known)] if count and len(rows) else rows[:0]
    chosen = free[:0]
    while len(chosen) < count and len(free):
        rows, weights = _weighted_sample(free, uncertainty[free].numpy(), rng)
        found = rows[_cover(features[rows], weights, labelled, min(ROUND, count - len(chosen)))]
        if not len(found):
            break
        chosen = np.concatenate([chosen, found])
        free = free[~np.isin(free, found)]
        labelled = torch.cat([labelled, features[found]])
    return chosen


def _weighted_sample(rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, Tensor]:
    """Draw rows by priority sampling, with weights under which any sum over them estimates the sum over all."""
    weights = np.maximum(weights, 1e-6)
    if len(rows) <= WEIGHED:
        return rows, torch.from_numpy(weights).float()
    priorities = weights / (1 - rng.random(len(rows)))
    order = np.argpartition(-priorities, WEIGHED)
    kept = order[:WEIGHED]
    return rows[kept], torch.from_numpy(np.maximum(weights[kept], priorities[order[WEIGHED]])).float()


def _cover(features: Tensor, weights: Tensor, labelled: Tensor, count: int) -> list[int]:
    """Choose rows one by one, each time the one that most raises the weighted likeness of all to a labelled row."""
    likeness = _likeness(features @ features.T)  # (N, N)
    covered = _likeness((features @ labelled.T).amax(1))  # (N,)
    chosen: list[int] = []
    while len(chosen) < count and (covered < COPY).any():
        gains = (likeness - covered).clamp_(min=0) @ weights
        chosen.append(int(gains.masked_fill_(covered >= COPY, -1).argmax()))
        covered = torch.maximum(covered, likeness[chosen[-1]])
        covered[chosen[-1]] = 1  # even a vector of zeros is chosen only once
    return chosen


def _likeness(cosines: Tensor) -> Tensor:
    return cosines.clamp(min=0) ** POWER
