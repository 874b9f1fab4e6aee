"""Whether features (N, d) tell images apart at all. Neither measure needs labels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def spread(features: Tensor) -> float:
    """The unit vectors' mean deviation in each dimension, over 1/sqrt(d): 1 if they fill the sphere, 0 if alike."""
    unit = F.normalize(features.nan_to_num(0, 0, 0))
    return unit.std(0, correction=0).mean().item() * math.sqrt(features.shape[1])


def effective_rank(features: Tensor) -> float:
    """RankMe: the exponential of the entropy of the singular values, from 1 to min(N, d)."""
    values = torch.linalg.svdvals(features.nan_to_num(0, 0, 0).double())
    return torch.special.entr(F.normalize(values, p=1, dim=0)).sum().exp().item()
