"""CIE Lab under D65: lightness from 0 to 100, and two colour axes. Elementwise, so mixed precision leaves it alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Each row is divided by the white point's value.
TO_XYZ = ((0.433953, 0.376219, 0.189828), (0.212671, 0.715160, 0.072169), (0.017758, 0.109477, 0.872766))
TO_RGB = torch.tensor(TO_XYZ, dtype=torch.double).inverse().tolist()
KNEE = 6 / 29


def _mix(x: Tensor, matrix: Sequence[Sequence[float]]) -> Tensor:
    return torch.stack([r * x[:, 0] + g * x[:, 1] + b * x[:, 2] for r, g, b in matrix], dim=1)


def to_lab(rgb: Tensor) -> Tensor:
    """Convert sRGB (N, 3, ...) from 0 to 1 into Lab."""
    xyz = _mix(torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92), TO_XYZ)
    x, y, z = torch.where(xyz > KNEE**3, xyz ** (1 / 3), xyz / (3 * KNEE**2) + 4 / 29).unbind(1)
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], dim=1)


def to_rgb(lab: Tensor) -> Tensor:
    """Convert Lab (N, 3, ...) into sRGB, clipped to 0 to 1."""
    y = (lab[:, 0] + 16) / 116
    f = torch.stack([y + lab[:, 1] / 500, y, y - lab[:, 2] / 200], dim=1)
    linear = _mix(torch.where(f > KNEE, f**3, 3 * KNEE**2 * (f - 4 / 29)), TO_RGB).clamp(0, 1)
    return torch.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)


def without_colour(rgb: Tensor) -> Tensor:
    """Return the grey sRGB images of the same lightness."""
    lab = to_lab(rgb)
    return to_rgb(torch.cat([lab[:, :1], 0 * lab[:, 1:]], dim=1))


def colour_bins() -> Tensor:
    """Return (bins, 2): the points of a grid of step 10 in ab that some sRGB colour is nearest to."""
    levels = torch.linspace(0, 1, 48)
    return ((to_lab(torch.cartesian_prod(levels, levels, levels))[:, 1:] / 10).round() * 10).unique(dim=0)
