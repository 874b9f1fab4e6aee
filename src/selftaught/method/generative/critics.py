"""Networks that give each picture, from 0 to 1, one score for how real it looks."""

import math
from itertools import pairwise

from torch import Tensor, nn

from selftaught.model import Model
from selftaught.nets.pooling import average_to


class Critic(nn.Module):
    """A critic scores pictures by strided convolutions down to about 4 x 4. No picture affects another's score."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        widths = [channels, *(min(256, 32 * 2**level) for level in range(max(1, round(math.log2(side / 4)))))]
        self.stages = nn.ModuleList()
        self.width = widths[-1]
        for inputs, outputs in pairwise(widths):
            norm = nn.GroupNorm(8, outputs) if self.stages else nn.Identity()
            self.stages.append(nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), norm, nn.LeakyReLU(0.2)))
        self.last = nn.Linear(self.width, 1)

    def maps(self, x: Tensor) -> list[Tensor]:
        """Return the feature map after each stage."""
        x = 2 * x - 1
        return [x := stage(x) for stage in self.stages]

    def logits(self, maps: list[Tensor]) -> Tensor:
        """Return one logit for each picture, from its `maps`. It is high if the picture looks real."""
        return self.last(maps[-1].mean((2, 3)))[:, 0]

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.maps(x))


class BackboneCritic(Critic):
    """This critic is the user's backbone with a linear layer on top."""

    def __init__(self, model: Model) -> None:
        nn.Module.__init__(self)
        self.model = model
        self.width = model.map_shapes(model.preprocessing.size)[-1][0]
        self.last = nn.Linear(16 * self.width, 1)

    def maps(self, x: Tensor) -> list[Tensor]:
        return self.model.maps(x)

    def logits(self, maps: list[Tensor]) -> Tensor:
        """The layer reads a 4 x 4 grid. A mean would let a generator put any texture anywhere."""
        return self.last(average_to(maps[-1], 4).flatten(1))[:, 0]
