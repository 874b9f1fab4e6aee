"""Masks for inpainting: (N, 1, side, side), true over about a quarter of the image."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.views.dice import Dice
from selftaught.views.geometry import Boxes, cutout

Shape = Literal["central", "block", "region"]


def draw_holes(shape: Shape, dice: Dice, side: int) -> Tensor:
    """Draw a mask for each image: a central square, four random blocks, or a smooth random region."""
    if shape == "region":  # the lowest quarter of smooth noise
        noise = F.interpolate(dice.uniform(1, 5, 5), (side, side), mode="bicubic")
        return noise <= noise.flatten(1).sort().values[:, side**2 // 4 - 1, None, None, None]
    holes = torch.zeros(len(dice.seeds), 1, side, side, device=dice.seeds.device)
    if shape == "central":
        start = holes.new_full((len(holes),), 0.25)
        return cutout(holes, Boxes(start, start, 2 * start, 2 * start), fill=1) > 0
    for _ in range(4):  # they may overlap
        top, left = dice.uniform(2, high=0.73).unbind(1)
        holes = cutout(holes, Boxes(top, left, *[torch.full_like(top, 0.27)] * 2), fill=1)
    return holes > 0
