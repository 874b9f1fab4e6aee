"""AutoAugment's learned policy (https://arxiv.org/abs/1805.09501), on whole batches. torchvision holds its table."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.views import colour
from selftaught.views.dice import Dice

OPERATIONS = (
    *("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Contrast", "Color", "Sharpness"),
    *("Posterize", "Solarize", "AutoContrast", "Equalize", "Invert"),
)


@cache
def _policy(small: bool, device: torch.device) -> Tensor:
    """Return (25, 2, 3): each sub-policy's two steps, as operation, probability and strength from 0 to 1."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    policies = AutoAugment(AutoAugmentPolicy.CIFAR10 if small else AutoAugmentPolicy.IMAGENET).policies
    table = [[(OPERATIONS.index(name), p, (level or 0) / 9) for name, p, level in steps] for steps in policies]
    return torch.tensor(table, device=device)


def autoaugment(x: Tensor, dice: Dice) -> Tensor:
    """Apply a random sub-policy to each image: CIFAR-10's up to 64 pixels, and ImageNet's above."""
    policy = _policy(x.shape[-1] <= 64, x.device)
    for step in policy[dice.bits() % len(policy)].unbind(1):
        operation, probability, strength = step.unbind(1)
        x = operate(x, torch.where(dice.chance(probability), operation, -1), strength, 2 * dice.chance(0.5) - 1)
    return x


def operate(x: Tensor, operation: Tensor, strength: Tensor, sign: Tensor) -> Tensor:
    """Every image passes through every operation, each of which leaves it alone unless it is the image's own."""
    on = {name: operation == number for number, name in enumerate(OPERATIONS)}
    amount = {name: sign * strength * chosen for name, chosen in on.items()}
    angle = (30 * amount["Rotate"]).deg2rad()
    cos, sin = angle.cos(), angle.sin()
    across = cos, 0.3 * amount["ShearX"] - sin, -2 * 150 / 331 * amount["TranslateX"]
    down = sin + 0.3 * amount["ShearY"], cos, -2 * 150 / 331 * amount["TranslateY"]
    grid = F.affine_grid(torch.stack([*across, *down], dim=1).view(-1, 2, 3), list(x.shape), align_corners=False)
    x = F.grid_sample(x, grid, mode="nearest", align_corners=False)
    x = colour.blend(x, *(1 + 0.9 * amount[name] for name in ("Brightness", "Contrast", "Color")))
    smooth = (9 * F.avg_pool2d(x, 3, 1) + 4 * x[..., 1:-1, 1:-1]) / 13
    detail = F.pad(x[..., 1:-1, 1:-1] - smooth, (1, 1, 1, 1))
    x = (x + 0.9 * amount["Sharpness"][:, None, None, None] * detail).clamp(0, 1)

    level = strength[:, None, None, None]
    values = (255 * x).round()
    step = 2 ** (4 * level).round()
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    results = {
        "Posterize": (values / step).floor() * step / 255,
        "Solarize": torch.where(x >= 1 - level, 1 - x, x),
        "AutoContrast": torch.where(high > low, (x - low) / (high - low), x),
        "Equalize": _equalised(values.long().flatten(2)).view(x.shape),
        "Invert": 1 - x,
    }
    for name, result in results.items():
        x = torch.where(on[name][:, None, None, None], result, x)
    return x


def _equalised(values: Tensor) -> Tensor:
    """Each value becomes the share of its band's pixels that are darker."""
    counts = values.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, torch.ones_like(values))
    darker = (counts.cumsum(2) - counts).gather(2, values)
    most = darker.amax(2, keepdim=True)
    return torch.where(most > 0, darker / most, values / 255)
