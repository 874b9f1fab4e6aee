"""Choosing a few rows that stand for many."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import sample_rows

CLUSTERED = 50_000  # rows at most; a sample this large has the same clusters


def representatives(features: Tensor, count: int, seed: int = 0) -> np.ndarray:
    """The row at the heart of each of `count` k-means clusters, the largest cluster first."""
    from sklearn.cluster import KMeans

    rows = sample_rows(len(features), max(CLUSTERED, count))
    unit, first = np.unique(F.normalize(features[rows]).numpy(), axis=0, return_index=True)  # copies count once
    means = KMeans(min(count, len(unit)), n_init=1, random_state=seed).fit(unit)
    distances = torch.from_numpy(unit - means.cluster_centers_[means.labels_]).norm(dim=1).numpy()
    by_distance = distances.argsort(kind="stable")
    _, nearest, sizes = np.unique(means.labels_[by_distance], return_index=True, return_counts=True)
    return rows[first[by_distance[nearest[np.argsort(-sizes, kind="stable")]]]]
