"""Losses that pull views of one image together and push other images away. `z` is (views, batch, width)."""

import torch
from torch import Tensor

from selftaught.losses.vectors import unit


def nt_xent(z: Tensor, temperature: float) -> Tensor:
    """Each view picks its partner from all other views. With more than two views, the mean over partners."""
    views, batch, _ = z.shape
    z = unit(z).flatten(0, 1)
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    logits = z @ z.T / temperature
    same_image = logits.view(views, batch, views, batch).diagonal(dim1=1, dim2=3)  # (views, views, batch)
    partners = (same_image.sum() - logits.diagonal().sum()) / (views * (views - 1) * batch)
    return logits.masked_fill(itself, -torch.inf).logsumexp(1).mean() - partners


def multiview_nce(z: Tensor, temperature: float) -> Tensor:
    """Each view picks its own image from the batch, where an image stands for the sum of its other views."""
    z = unit(z)
    targets = unit(z.sum(0) - z, floor=0.1)  # views that cancel out give no direction
    logits = z @ targets.mT / temperature  # (views, batch, batch)
    return (logits.logsumexp(2) - logits.diagonal(dim1=1, dim2=2)).mean()
