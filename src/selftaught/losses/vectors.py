"""Operations on rows of vectors that several losses share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

BLOCK = 2**22  # similarities held at once


def widen(z: Tensor) -> Tensor:
    return z.to(torch.promote_types(z.dtype, torch.float32))


def unit(z: Tensor, floor: float = 1e-3) -> Tensor:
    """Rows scaled to length 1. The floor keeps a zero row's gradient within the range of fp16."""
    return F.normalize(widen(z), dim=-1, eps=floor)


def mean_by_blocks(losses: Callable[[slice], Tensor], rows: int, columns: int) -> Tensor:
    """The mean loss of the rows. A large table of similarities is never whole: backward works each block out again."""
    size = max(64, BLOCK // columns)
    if rows <= size:
        return losses(slice(0, rows)).mean()
    blocks = (slice(start, start + size) for start in range(0, rows, size))
    return torch.cat([checkpoint(losses, b, use_reentrant=False, preserve_rng_state=False) for b in blocks]).mean()
