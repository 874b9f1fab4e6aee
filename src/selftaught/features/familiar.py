"""Setting how far from the user's images a new one may lie and still be familiar."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.nets.familiarity import Familiarity

KEPT = 1024  # images, at most, whose features a model carries
FAMILIAR = 0.995  # the share of the user's own images that lie within the limit


def familiarity_of(features: Tensor, labelled: int) -> Familiarity:
    """Fit the layer to a backbone's output (N, width), of which the first rows are the `labelled` images.

    It reads the plain output, since adapting evens out the very directions in which foreign images stand apart.
    """
    order = np.random.default_rng(0).permutation(len(features))
    first = order[order < labelled][: KEPT // 2]  # so that a class that is rare in the pool is still familiar
    rows = np.concatenate([first, order[~np.isin(order, first)]])[:KEPT]
    layer = Familiarity(len(rows), features.shape[1])
    layer.bank.copy_(F.normalize(features[rows]))
    middle, high, highest = layer.distances(layer.bank, skip=1).quantile(torch.tensor([0.5, 0.97, FAMILIAR])).tolist()
    limit = min(highest, high + 3 * (high - middle))  # a few strays in the folder must not make everything familiar
    layer.limit.fill_(max(limit, 1e-5) * (1 + 10 / len(rows)))  # few images show less of the variety than there is
    return layer
