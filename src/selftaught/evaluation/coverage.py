"""This module chooses a few images that stand for many."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import sample_rows

CLUSTERED = 50_000  # rows at most; a sample this large has the same clusters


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
