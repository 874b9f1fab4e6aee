"""Masks and boxes drawn on their images."""

import colorsys

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.views.thumbnails import thumbnail, to_rgb

SIDE = 192
COLOURS = [tuple(round(255 * c) for c in colorsys.hsv_to_rgb(0.618 * number % 1, 0.9, 1)) for number in range(256)]


def with_mask(image: Tensor, mask: np.ndarray) -> str:
    """Return a thumbnail tinted by the mask's classes. The first, usually the background, is left clear."""
    classes = F.interpolate(torch.tensor(mask)[None, None], (SIDE, SIDE))[0, 0].long()
    tints = (torch.tensor(COLOURS)[classes] / 255).permute(2, 0, 1)
    return thumbnail(torch.lerp(_square(image), tints, 0.55 * (classes > 0)), mask.shape[1] / mask.shape[0], SIDE)


def with_boxes(image: Tensor, boxes: np.ndarray, shape: tuple[int, int]) -> str:
    """Return a thumbnail with `boxes` drawn: rows of x, y, width, height and class on an image of that `shape`."""
    picture = _square(image)
    for x, y, width, height, label, *_ in boxes * [*(SIDE / length for length in shape[::-1] * 2), 1, 1]:
        top, left, bottom, right = (int(np.clip(edge, 0, SIDE)) for edge in (y, x, y + height, x + width))
        inside = picture[:, top:bottom, left:right]
        kept = inside[:, 2:-2, 2:-2].clone()
        inside[:] = torch.tensor(COLOURS[(int(label) + 1) % 256])[:, None, None] / 255
        inside[:, 2:-2, 2:-2] = kept
    return thumbnail(picture, shape[1] / shape[0], SIDE)


def _square(image: Tensor) -> Tensor:
    return F.interpolate(to_rgb(image)[None], (SIDE, SIDE), mode="bilinear", antialias=True)[0]
