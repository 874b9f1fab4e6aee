"""Masks and boxes, moved exactly as their images are."""

import torch
from torch import Tensor

from selftaught.views.geometry import Boxes, transpose


def move_masks(masks: Tensor, crops: Boxes, transposed: Tensor, side: int) -> Tensor:
    """(N, H, W) to (N, side, side), each pixel from the nearest."""
    centres = (torch.arange(side, device=masks.device) + 0.5) / side
    rows, columns = (
        ((start[:, None] + extent[:, None] * centres) * length).long().clamp(0, length - 1)
        for start, extent, length in (
            (crops.top, crops.height, masks.shape[1]),
            (crops.left, crops.width, masks.shape[2]),
        )
    )
    images = torch.arange(len(masks), device=masks.device)[:, None, None]
    return transpose(masks[images, rows[:, :, None], columns[:, None]][:, None], transposed)[:, 0]


def move_boxes(boxes: Tensor, crops: Boxes, transposed: Tensor) -> Tensor:
    """(N, M, 5): corners as shares of the image, and a class. A box that is mostly cropped away gets the class -1."""
    start, extent = (
        torch.stack(pair, dim=1)[:, None, None] for pair in ((crops.left, crops.top), (crops.width, crops.height))
    )
    corners = (boxes[..., :4].unflatten(2, (2, 2)) - start) / extent  # (N, M, corner, axis)
    corners = torch.where(transposed[:, None, None, None], corners.flip(3), corners).sort(2).values
    whole, visible = (ends.diff(dim=2).prod(3) for ends in (corners, corners.clamp(0, 1)))
    return torch.cat([corners.clamp(0, 1).flatten(2), torch.where(visible > 0.3 * whole, boxes[..., 4:], -1)], dim=2)
