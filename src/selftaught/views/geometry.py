"""Operations that move pixels."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.views.dice import Dice


class Boxes(NamedTuple):
    """Boxes are crops as fractions of the image, each (N,). A negative extent runs backwards, and so mirrors."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor

    def flipped(self, across: Tensor, down: Tensor) -> "Boxes":
        """Mirror the crops left to right where `across` is true, and top to bottom where `down` is."""
        return Boxes(
            self.top + self.height * down,
            self.left + self.width * across,
            torch.where(down, -self.height, self.height),
            torch.where(across, -self.width, self.width),
        )


def unit_range(images: Tensor) -> Tensor:
    """Convert stored integers to floats from 0 to 1."""
    return images if images.is_floating_point() else images.float().div_(torch.iinfo(images.dtype).max)


def resize(x: Tensor, side: int | tuple[int, int]) -> Tensor:
    """Resize images to a square of `side`, or to that height and width, bicubic and antialiased."""
    shape = (side, side) if isinstance(side, int) else side
    return x if x.shape[2:] == shape else F.interpolate(x, shape, mode="bicubic", antialias=True).clamp(0, 1)


def draw_boxes(dice: Dice, aspect: Tensor, area: tuple[float, float]) -> Boxes:
    """Draw crops that cover a share in `area`, and are 3:4 to 4:3 in each image's original `aspect`."""
    share, stretch, down, across = dice.uniform(4).unbind(1)
    share = area[0] + (area[1] - area[0]) * share
    ratio = ((2 * stretch - 1) * math.log(4 / 3)).exp() / aspect
    width, height = (share * ratio).sqrt(), (share / ratio).sqrt()
    excess = torch.maximum(width, height).clamp(min=1)
    width, height = width / excess, height / excess
    if area[0] == 1:
        width = height = torch.ones_like(share)
    return Boxes(down * (1 - height), across * (1 - width), height, width)


def resized_crop(x: Tensor, boxes: Boxes, side: int) -> Tensor:
    """Cut V boxes from each of B images to (V * B, C, side, side), bilinear and antialiased."""
    x = mix_rows(x, *_taps(boxes.top, boxes.height, x.shape[2], side))
    return mix_rows(x.mT, *_taps(boxes.left, boxes.width, x.shape[3], side)).mT


def mix_rows(x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Each new row is a weighted sum of some `rows` of its image; both are (V * B, new rows, taps) for B images.

    An embedding bag is such a sum. Its shapes are fixed whatever the rows are, and it costs only the taps.
    """
    batch, channels, height, width = x.shape
    planes = torch.arange(len(rows) * channels, dtype=torch.int32, device=x.device) % (batch * channels)
    rows = rows.int().contiguous()[:, None] + height * planes.view(-1, channels, 1, 1)
    weights = weights.contiguous()[:, None].expand_as(rows).flatten(0, 2)
    mixed = F.embedding_bag(rows.flatten(0, 2), x.reshape(-1, width), per_sample_weights=weights, mode="sum")
    return mixed.view(len(rows), channels, -1, width)


def _taps(start: Tensor, extent: Tensor, source: int, side: int) -> tuple[Tensor, Tensor]:
    """Return the pixels and weights (N, side, taps) of a triangle filter that widens when the crop shrinks."""
    start, extent = start * source, extent * source  # N comes last until the end, since short last axes are slow
    centres = start + extent * (torch.arange(side, device=start.device)[:, None] + 0.5) / side
    reach = (extent.abs() / side).clamp(min=1)
    taps = torch.arange(math.ceil(2 * max(1, source / side)), device=start.device)[:, None, None]
    pixels = (centres - reach + 0.5).floor() + 0.5 + taps
    inside = (pixels - start - extent / 2).abs() < extent.abs() / 2 + 0.499
    weights = (1 - (pixels - centres).abs() / reach).clamp(min=0) * inside
    weights = weights / weights.sum(0).clamp(min=1e-6)
    return pixels.clamp(0, source - 1).permute(2, 1, 0), weights.permute(2, 1, 0)


def transpose(x: Tensor, chosen: Tensor) -> Tensor:
    """Transpose the chosen images. With random flips both ways, this gives all eight flips and quarter turns."""
    return torch.where(chosen[:, None, None, None], x.mT, x)


def rotate(x: Tensor, degrees: Tensor) -> Tensor:
    """Turn square images anticlockwise about the centre; the corners become black."""
    cos, sin = degrees.deg2rad().cos()[:, None, None], degrees.deg2rad().sin()[:, None, None]
    across = (2 * torch.arange(x.shape[3], device=x.device) + 1) / x.shape[3] - 1
    down = across[:, None]
    grid = torch.stack([cos * across - sin * down, sin * across + cos * down], dim=3)
    return F.grid_sample(x, grid, align_corners=False)


def cutout(x: Tensor, boxes: Boxes, fill: float = 0.5) -> Tensor:
    """Set each image's pixels inside its box to `fill`."""

    def covered(start: Tensor, extent: Tensor, length: int) -> Tensor:
        centres = (torch.arange(length, device=x.device) + 0.5) / length
        return (centres > start[:, None]) & (centres < (start + extent)[:, None])

    rows, columns = covered(boxes.top, boxes.height, x.shape[2]), covered(boxes.left, boxes.width, x.shape[3])
    return x.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], fill)
