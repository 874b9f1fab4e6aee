"""What methods carry from step to step: a teacher, a queue, a bank. All of it is buffers, so it is saved for free."""

import copy
import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from selftaught.losses.vectors import unit
from selftaught.views import Dice

Net = TypeVar("Net", bound=nn.Module)


def frozen_copy(net: Net) -> Net:
    """Return a copy of the network that takes no gradients."""
    return copy.deepcopy(net).requires_grad_(False)


def follow(teacher: nn.Module, student: nn.Module, momentum: float | Tensor) -> None:
    """Move the teacher's weights towards the student's. It keeps its own batch-norm statistics.

    `torch._foreach_lerp_` rounds differently, which would change the weights of seeded runs.
    """
    weights: list[Tensor] = list(teacher.parameters())
    gaps = torch._foreach_sub(list(student.parameters()), weights)
    torch._foreach_mul_(gaps, 1 - momentum)
    torch._foreach_add_(weights, gaps)


def rising(momentum: float, progress: Tensor) -> Tensor:
    """Return a momentum that rises from `momentum` to 1 along a cosine, as `progress` goes from 0 to 1."""
    return 1 - (1 - momentum) * (1 + (math.pi * progress).cos()) / 2


def thawed(weight: Tensor, progress: Tensor, start: float = 0.01) -> Tensor:
    """Return `weight`, cut off from its gradient until `progress` reaches `start`."""
    return torch.where(progress >= start, weight, weight.detach())


class Queue(nn.Module):
    """A queue holds the newest `size` keys and their images' indices. It starts with random keys of index -1."""

    keys: Tensor
    owners: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", unit(torch.randn(size, width)))
        self.register_buffer("owners", torch.full((size,), -1))

    def push(self, keys: Tensor, owners: Tensor) -> None:
        """Add `keys` (N, width) of the images `owners` (N,), and drop the N oldest."""
        self.keys.copy_(torch.cat([unit(keys), self.keys])[: len(self.keys)])
        self.owners.copy_(torch.cat([owners, self.owners])[: len(self.owners)])

    def nearest(self, z: Tensor) -> Tensor:
        """Return the key with the largest cosine to each row of `z` (..., width)."""
        return self.keys[(unit(z) @ self.keys.T).argmax(-1)]


class Bank(nn.Module):
    """A memory bank holds a unit vector for each image: a moving average of its projections, at first random."""

    rows: Tensor
    seen: Tensor

    def __init__(self, images: int, width: int) -> None:
        super().__init__()
        self.register_buffer("rows", unit(torch.randn(images, width)))
        self.register_buffer("seen", torch.zeros(images, dtype=torch.bool))

    def blend(self, index: Tensor, z: Tensor, momentum: float) -> Tensor:
        """Return the rows at `index` averaged with `z`. An image's first projection replaces its random row."""
        kept = momentum * self.seen[index, None].float()  # (N, 1)
        return unit(torch.lerp(unit(z), self.rows[index], kept))

    def update(self, index: Tensor, z: Tensor, momentum: float) -> None:
        """Average the projections `z` into the rows at `index`."""
        self.rows.index_copy_(0, index, self.blend(index, z, momentum))
        self.seen.index_fill_(0, index, True)

    def fill(self, z: Tensor) -> None:
        """Set every row to its image's projection. Random rows would teach noise for much of a short run."""
        self.update(torch.arange(len(z), device=z.device), z, momentum=0)

    def sample(self, count: int, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """Draw rows uniformly, with their indices. The batch shares one draw, so scoring is one matrix product."""
        owners = Dice(seeds[:1]).bits(count)[0] % len(self.rows)
        return self.rows[owners], owners
