"""Random numbers that are a pure function of one seed for each image.

So a step draws the same views on any device, after any resume and however its batch is split, and there is no
generator state for a CUDA graph to capture.
"""

import math

import torch
from torch import Tensor

MASK = 2**32 - 1


def _mix(x: Tensor) -> Tensor:
    """Hash 32-bit integers. Both multipliers are below 2^31, so no product overflows int64."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & MASK
    return x ^ (x >> 15)


class Dice:
    """Dice are a random generator with one seed for each image. Each call draws afresh, one row for each seed."""

    def __init__(self, seeds: Tensor) -> None:
        self.seeds = seeds  # (N,) int64 below 2^32
        self.draws = 0

    def bits(self, *shape: int) -> Tensor:
        """Draw integers (N, *shape) below 2^32."""
        self.draws += 1
        keys = _mix(self.seeds ^ (self.draws * 0x9E3779B9 & MASK))
        places = _mix(torch.arange(math.prod(shape), device=keys.device)) if shape else 0  # the hash of 0
        return _mix(keys[:, None] ^ places).view(-1, *shape)

    def repeat(self, count: int) -> "Dice":
        """Return dice for `count` views of each image: the first view of every image, then the second."""
        return Dice(self.bits(count).T.flatten())

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Draw floats (N, *shape) between `low` and `high`."""
        return low + (high - low) * ((self.bits(*shape) >> 9) + 0.5) / 2**23

    def normal(self, *shape: int) -> Tensor:
        """Draw (N, *shape) from the standard normal distribution."""
        return math.sqrt(2) * self.uniform(*shape, low=-1).erfinv()

    def chance(self, probability: float | Tensor) -> Tensor:
        """Draw (N,) booleans, each true with that probability."""
        return self.uniform() < probability
