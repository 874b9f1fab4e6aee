"""Masks and boxes, moved exactly as their images are."""

import torch
from torch import Tensor

from selftaught.views.geometry import Boxes, transpose


def move_masks(masks: Tensor, crops: Boxes, transposed: Tensor, side: int) -> Tensor:
    """Crop masks (N, H, W) to (N, side, side), by nearest neighbour."""
    centres = (torch.arange(side, device=masks.device) + 0.5) / side

    def nearest(start: Tensor, extent: Tensor, length: int) -> Tensor:
        return ((start[:, None] + extent[:, None] * centres) * length).long().clamp(0, length - 1)

    rows = nearest(crops.top, crops.height, masks.shape[1])  # (N, side)
    columns = nearest(crops.left, crops.width, masks.shape[2])
    images = torch.arange(len(masks), device=masks.device)[:, None, None]
    return transpose(masks[images, rows[:, :, None], columns[:, None]][:, None], transposed)[:, 0]


def move_boxes(boxes: Tensor, crops: Boxes, transposed: Tensor) -> Tensor:
    """Move boxes (N, M, 5), corners as shares and a class, into the crops. One mostly cut off gets the class -1."""
    start = torch.stack([crops.left, crops.top], dim=1)[:, None, None]
    extent = torch.stack([crops.width, crops.height], dim=1)[:, None, None]
    corners = (boxes[..., :4].unflatten(2, (2, 2)) - start) / extent  # (N, M, corner, axis)
    corners = torch.where(transposed[:, None, None, None], corners.flip(3), corners).sort(2).values
    whole, visible = (ends.diff(dim=2).prod(3) for ends in (corners, corners.clamp(0, 1)))
    return torch.cat([corners.clamp(0, 1).flatten(2), torch.where(visible > 0.3 * whole, boxes[..., 4:], -1)], dim=2)
