"""This module measures, without labels, whether features (N, d) tell images apart at all."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def spread(features: Tensor) -> float:
    """Return the unit vectors' mean deviation per dimension, times sqrt(d): 1 if they fill the sphere, 0 if alike."""
    unit = F.normalize(features.nan_to_num(0, 0, 0))
    return unit.std(0, correction=0).mean().item() * math.sqrt(features.shape[1])


def effective_rank(features: Tensor) -> float:
    """Return RankMe, the exponential of the entropy of the singular values. It lies from 1 to min(N, d)."""
    values = torch.linalg.svdvals(features.nan_to_num(0, 0, 0).double())
    return torch.special.entr(F.normalize(values, p=1, dim=0)).sum().exp().item()
