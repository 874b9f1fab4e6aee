"""Operations on each pixel's values. Parameters are (N,) unless stated."""

import torch
from torch import Tensor


def luma(x: Tensor) -> Tensor:
    """Return (N, 1, H, W): perceived brightness for RGB, and the mean of the bands otherwise."""
    if x.shape[1] != 3:
        return x.mean(1, keepdim=True)
    return (0.2989 * x[:, 0:1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:3], alpha=0.114)


def blend(x: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """Scale each image's distance from black, from its mean grey and from its grey version.

    The three are one linear map, so images can take different ones in the same pass.
    """
    b, c, s = (factor[:, None, None, None] for factor in (brightness, contrast, saturation))
    grey = luma(x)
    level = b * (1 - c) * grey.mean((2, 3), keepdim=True)
    rest = grey.mul_(b * c * (1 - s)).add_(level)
    return torch.addcmul(rest, x, b * c * s).clamp_(0, 1)


def jitter(x: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """Scale brightness, contrast and saturation by `factors` (N, 3), each at its turn in `order` (N, 3)."""
    for turn in range(3):
        x = blend(x, *torch.where(order == turn, factors, 1).unbind(1))
    return x


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Move round the HSV colour wheel. Only RGB has a hue."""
    if x.shape[1] != 3:
        return x
    red, green, blue = x.split(1, dim=1)
    value, least = torch.maximum(red, green).clamp_(min=blue), torch.minimum(red, green).clamp_(max=blue)
    chroma = value - least
    # In sixths of a turn from red: green rises, red falls, then blue rises. The other way round it is negative.
    hue = (green + blue).sub_(red).sub_(least).add_(chroma).div_(chroma + 1e-8).copysign_(green - blue)
    # Each channel is full within a sixth of its own hue, and fades out over the next sixth.
    offset = turns[:, None, None, None] + 1.5 - torch.arange(3, device=x.device)[:, None, None] / 3
    position = torch.add(offset, hue, alpha=1 / 6)
    fade = position.frac_().sub_(0.5).abs_().clamp_(1 / 6, 1 / 3)
    return torch.addcmul(value + chroma, chroma, fade, value=-6).clamp_(0, 1)


def to_grey(x: Tensor, chosen: Tensor) -> Tensor:
    """Replace the chosen images by their grey versions."""
    share = chosen[:, None, None, None].to(x.dtype)
    return torch.addcmul(luma(x) * share, x, 1 - share)


def solarise(x: Tensor, chosen: Tensor) -> Tensor:
    """Invert values above a half."""
    return torch.minimum(x, (2 - chosen[:, None, None, None].to(x.dtype)) - x)


def gain(x: Tensor, factors: Tensor) -> Tensor:
    """Scale each band by `factors` (N, C)."""
    return (x * factors[:, :, None, None]).clamp_(0, 1)


def add_noise(x: Tensor, sigma: Tensor, noise: Tensor) -> Tensor:
    """Add `noise`, which has the images' shape, scaled by each image's `sigma`."""
    return torch.addcmul(x, noise, sigma[:, None, None, None]).clamp_(0, 1)
