"""Small pictures that a page can hold inline."""

import base64
import io

from PIL import Image
from torch import Tensor

from selftaught.views import unit_range


def to_rgb(image: Tensor) -> Tensor:
    """Return three bands from 0 to 1 to show: the image's first three, or else its first one repeated."""
    return unit_range(image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1))


def thumbnail(image: Tensor, aspect: float = 1.0, side: int = 80) -> str:
    """Return an image (C, H, W) as a JPEG in base64, whose longer side is `side`."""
    picture = Image.fromarray((255 * to_rgb(image).clamp(0, 1)).round().byte().permute(1, 2, 0).cpu().numpy())
    shape = max(1, round(side * min(1, aspect))), max(1, round(side / max(1, aspect)))
    picture.resize(shape, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
