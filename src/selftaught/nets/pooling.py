"""Pooling a map to a grid of any size, on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def average_to(x: Tensor, side: int) -> Tensor:
    """Average maps (N, C, H, W) to (N, C, side, side), over the windows of `adaptive_avg_pool2d`.

    Apple's GPUs have that function only for sizes that divide, so the others take two small matrix products.
    """
    height, width = x.shape[2:]
    if height % side == width % side == 0 or side % height == side % width == 0:
        return F.adaptive_avg_pool2d(x, side)
    rows = _windows(height, side, x)  # (side, H)
    columns = _windows(width, side, x)  # (side, W)
    across = x @ columns.T / columns.sum(1)  # (N, C, H, side)
    return rows @ across / rows.sum(1, keepdim=True)


def _windows(length: int, count: int, like: Tensor) -> Tensor:
    """Return (count, length), with ones where a pixel overlaps one of `count` equal stretches of its row."""
    pixels = torch.arange(length, device=like.device)
    stretches = torch.arange(count, device=like.device)[:, None]
    overlaps = (pixels * count < (stretches + 1) * length) & (stretches * length < (pixels + 1) * count)
    return overlaps.to(like.dtype)
