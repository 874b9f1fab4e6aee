"""Operations on each pixel's neighbourhood."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.views.geometry import mix_rows


def blur(x: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur square images with a Gaussian of `sigma` (N,) pixels, mirroring their edges."""
    count, _, side, _ = x.shape
    offsets = torch.arange(-radius, radius + 1, device=x.device)
    kernel = (-0.5 * (offsets / sigma[:, None]) ** 2).clamp(min=-30).softmax(1)  # the floor avoids slow subnormals
    read = side - 1 - (side - 1 - (torch.arange(side, device=x.device)[:, None] + offsets).abs()).abs()  # (side, taps)
    taps = read.expand(count, -1, -1), kernel[:, None].expand(-1, side, -1)
    return mix_rows(mix_rows(x.mT, *taps).mT, *taps)  # columns first, as a crop leaves them in memory


def sobel(x: Tensor, chosen: Tensor) -> Tensor:
    """Replace the chosen images by each band's edge strength, where a step from 0 to 1 gives 1."""
    edges = (torch.hypot(*_sobel(x)) / 4).clamp(max=1)
    return torch.where(chosen[:, None, None, None], edges, x)


def gradients(x: Tensor) -> Tensor:
    """Return the mean band's Sobel gradient in one direction for each band, or its strength for a lone band."""
    across, down = _sobel(x.mean(1, keepdim=True))
    if x.shape[1] == 1:
        return (across**2 + down**2).sqrt() / 2
    angles = [math.pi * band / x.shape[1] for band in range(x.shape[1])]
    return torch.cat([math.cos(angle) * across + math.sin(angle) * down for angle in angles], dim=1) / 2


def _sobel(x: Tensor) -> tuple[Tensor, Tensor]:
    def across(p: Tensor) -> Tensor:
        change = p[..., 2:] - p[..., :-2]
        return change[..., :-2, :] + 2 * change[..., 1:-1, :] + change[..., 2:, :]

    padded = F.pad(x, (1, 1, 1, 1), mode="replicate")
    return across(padded), across(padded.mT).mT
