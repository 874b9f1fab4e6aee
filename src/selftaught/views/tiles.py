"""Cutting an image into 3 x 3 tiles, without the cues that would give their places away."""

import torch
from torch import Tensor

from selftaught.views.dice import Dice
from selftaught.views.geometry import Boxes, resized_crop


def span(tile: int, gap: int, jitter: int) -> int:
    """Return the side of an image that holds the grid."""
    return 3 * tile + 2 * gap + 2 * jitter


def cut_tiles(x: Tensor, dice: Dice, tile: int, gap: int, jitter: int) -> Tensor:
    """Return (9 * N, C, tile, tile): every image's top left tile, then the next. Each shifts by whole pixels."""
    side = x.shape[-1]
    places = torch.arange(9, device=x.device)[:, None]
    top, left = (
        (cell * (tile + gap) + dice.bits(9).T % (2 * jitter + 1)).flatten() / side for cell in (places // 3, places % 3)
    )
    extent = torch.full_like(top, tile / side)
    return resized_crop(x, Boxes(top, left, extent, extent), tile)


def equalise(tiles: Tensor) -> Tensor:
    """Give each tile the same mean and deviation, so that brightness does not tell neighbours."""
    deviation, mean = torch.std_mean(tiles, (1, 2, 3), keepdim=True)
    return 0.5 + 0.2 * (tiles - mean) / (deviation + 0.02)


def drop_colour(tiles: Tensor, dice: Dice, probability: float) -> Tensor:
    """Keep one channel, and fill the rest with faint noise. A lens shifts colours more the further from its centre."""
    channels = torch.arange(tiles.shape[1], device=tiles.device)
    dropped = dice.chance(probability)[:, None] & (dice.bits(1) % len(channels) != channels)
    return torch.where(dropped[:, :, None, None], 0.5 + 0.002 * dice.normal(*tiles.shape[1:]), tiles)
