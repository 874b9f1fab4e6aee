"""Regularisers that spread a batch's vectors out, so that a loss without negatives cannot collapse them."""

import torch
from torch import Tensor

from selftaught.losses.vectors import unit, widen

KNOTS, HIGHEST_FREQUENCY = 17, 3.0  # of SIGReg's integral


def koleo(z: Tensor) -> Tensor:
    """Return minus the mean log distance from each row of `z` (batch, width) to its nearest, all at length 1."""
    z = unit(z)
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    nearest = (z @ z.T).detach().masked_fill(itself, -torch.inf).argmax(1)
    return -((z - z[nearest]).norm(dim=1) + 1e-8).log().mean()


def sigreg(z: Tensor, directions: Tensor) -> Tensor:
    """Return how far each view of `z` (views, batch, width) is from a standard Gaussian, along `directions` (n, width).

    This is the Epps-Pulley statistic: the squared gap between the batch's characteristic function and the Gaussian's,
    integrated under a Gaussian window, times the batch size.
    """
    z = widen(z)
    t = torch.linspace(0, HIGHEST_FREQUENCY, KNOTS, dtype=z.dtype, device=z.device)
    gaussian = (-(t**2) / 2).exp()
    angles = (z @ unit(directions).T)[..., None] * t  # (views, batch, n, knots)
    gaps = (angles.cos().mean(1) - gaussian) ** 2 + angles.sin().mean(1) ** 2
    return z.shape[1] * 2 * torch.trapezoid(gaps * gaussian, t).mean()  # the integrand is even, so half of it serves


def lejepa(z: Tensor, main_views: int, directions: Tensor, sigreg_share: float) -> Tensor:
    """Each view of `z` (views, batch, width) should equal the mean of its image's main views, and be Gaussian."""
    z = widen(z)
    invariance = (z - z[:main_views].mean(0)).square().mean()
    return torch.lerp(invariance, sigreg(z, directions), sigreg_share)
