"""Operations on rows of vectors that several losses share."""

import torch
import torch.nn.functional as F
from torch import Tensor


def widen(z: Tensor) -> Tensor:
    return z.to(torch.promote_types(z.dtype, torch.float32))


def unit(z: Tensor, floor: float = 1e-3) -> Tensor:
    """Rows scaled to length 1. The floor keeps a zero row's gradient within the range of fp16."""
    return F.normalize(widen(z), dim=-1, eps=floor)
