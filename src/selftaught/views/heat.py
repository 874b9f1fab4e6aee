"""A heat map drawn on its image."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.views.thumbnails import to_rgb


def with_heat(image: Tensor, heat: np.ndarray) -> Tensor:
    """Return the image (3, H, W) under a coarse map: clear at 0, yellow where it is low, and red from a half."""
    picture = to_rgb(image)
    level = F.interpolate(torch.tensor(heat)[None, None].float(), picture.shape[1:], mode="bilinear")[0].clamp(0, 1)
    tint = torch.cat([torch.ones_like(level), (1 - 2 * level).clamp(min=0), torch.zeros_like(level)])
    return torch.lerp(picture, tint, 0.6 * level.sqrt())
