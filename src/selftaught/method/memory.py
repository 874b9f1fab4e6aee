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
    return copy.deepcopy(net).requires_grad_(False)


def follow(teacher: nn.Module, student: nn.Module, momentum: float | Tensor) -> None:
    """Move the teacher's weights towards the student's. It keeps its own batch-norm statistics."""
    weights: list[Tensor] = list(teacher.parameters())
    gaps = torch._foreach_sub(list(student.parameters()), weights)
    torch._foreach_mul_(gaps, 1 - momentum)
    torch._foreach_add_(weights, gaps)


def rising(momentum: float, progress: Tensor) -> Tensor:
    """From `momentum` to 1, along a cosine."""
    return 1 - (1 - momentum) * (1 + (math.pi * progress).cos()) / 2


def thawed(weight: Tensor, progress: Tensor, start: float = 0.01) -> Tensor:
    """`weight`, which gets no gradient until that share of the run has passed."""
    return torch.where(progress >= start, weight, weight.detach())


class Queue(nn.Module):
    """The newest `size` keys, and the image that each came from. It starts as random directions that nobody owns."""

    keys: Tensor
    owners: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", unit(torch.randn(size, width)))
        self.register_buffer("owners", torch.full((size,), -1))

    def push(self, keys: Tensor, owners: Tensor) -> None:
        self.keys.copy_(torch.cat([unit(keys), self.keys])[: len(self.keys)])
        self.owners.copy_(torch.cat([owners, self.owners])[: len(self.owners)])


class Bank(nn.Module):
    """A unit vector for each image: a moving average of its projections. It starts as random directions."""

    rows: Tensor
    seen: Tensor

    def __init__(self, images: int, width: int) -> None:
        super().__init__()
        self.register_buffer("rows", unit(torch.randn(images, width)))
        self.register_buffer("seen", torch.zeros(images, dtype=torch.bool))

    def blend(self, index: Tensor, z: Tensor, momentum: float) -> Tensor:
        """What these rows become with `z`. An image's first visit replaces its random start."""
        return unit(torch.lerp(unit(z), self.rows[index], momentum * self.seen[index, None].float()))

    def update(self, index: Tensor, z: Tensor, momentum: float) -> None:
        self.rows.index_copy_(0, index, self.blend(index, z, momentum))
        self.seen.index_fill_(0, index, True)

    def fill(self, z: Tensor) -> None:
        """With every image's projection. Random rows would teach noise for an epoch, which is much of a short run."""
        self.update(torch.arange(len(z), device=z.device), z, momentum=0)

    def sample(self, count: int, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """Rows drawn evenly, and their images. One draw serves the whole batch, which makes it one matrix product."""
        owners = Dice(seeds[:1]).bits(count)[0] % len(self.rows)
        return self.rows[owners], owners
