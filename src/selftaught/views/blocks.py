"""Blocks of patches for a transformer to hide, whose number is fixed while their places and shapes are random."""

import math

import torch
from torch import Tensor

from selftaught.views.dice import Dice


def block_distances(dice: Dice, grid: int, blocks: int, area: float, aspect: tuple[float, float]) -> Tensor:
    """Return (N, blocks, grid^2): how far each of these random rectangles must grow to cover each patch.

    A rectangle covers the share `area` of the image at a distance of 1, and then lies inside it. So the patches of the
    least distances form a block, whatever their number.
    """
    ratio = dice.uniform(blocks, 1, low=math.log(aspect[0]), high=math.log(aspect[1])).exp()  # height over width
    middles = (torch.arange(grid, device=ratio.device) + 0.5) / grid

    def along(extent: Tensor) -> Tensor:
        centre = extent / 2 + dice.uniform(blocks, 1) * (1 - extent)
        return (middles - centre).abs() / (extent / 2)  # (N, blocks, grid)

    rows, columns = along((area * ratio).sqrt()), along((area / ratio).sqrt())
    return torch.maximum(rows[:, :, :, None], columns[:, :, None]).flatten(2)


def least(distances: Tensor, count: int) -> Tensor:
    """Return the places of the `count` least distances, nearest first. Ties are broken alike on every device."""
    return distances.argsort(dim=-1, stable=True)[..., :count]
