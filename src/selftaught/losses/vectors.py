"""Operations on rows of vectors that losses, clustering and probes share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

BLOCK = 2**22  # similarities held at once


def widen(z: Tensor) -> Tensor:
    """Convert a tensor to fp32, unless it is already more precise."""
    return z.to(torch.promote_types(z.dtype, torch.float32))


def unit(z: Tensor, floor: float = 1e-3) -> Tensor:
    """Scale rows to length 1. The floor keeps a zero row's gradient within the range of fp16."""
    return F.normalize(widen(z), dim=-1, eps=floor)


def principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances (k,) and principal axes (d, k) of centred rows, largest first.

    They are found in fp64, since in fp32 LAPACK fails on input of low rank.
    """
    if len(x) > x.shape[1]:
        axes, variances, _ = torch.linalg.svd((x.T @ x).cpu().double() / len(x))
        return variances.to(x), axes.to(x)
    _, values, axes = torch.linalg.svd(x.cpu().double(), full_matrices=False)
    return (values**2 / len(x)).to(x), axes.T.to(x)


def mean_by_blocks(losses: Callable[[slice], Tensor], rows: int, columns: int) -> Tensor:
    """Average `losses` over all rows, a block at a time. Backward recomputes each, so no large table is held."""
    size = max(64, BLOCK // columns)
    if rows <= size:
        return losses(slice(0, rows)).mean()
    blocks = (slice(start, start + size) for start in range(0, rows, size))
    return torch.cat([checkpoint(losses, b, use_reentrant=False, preserve_rng_state=False) for b in blocks]).mean()
