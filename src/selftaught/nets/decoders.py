"""From feature maps back to pictures."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.nets.blocks import conv


class Decoder(nn.Module):
    """A decoder doubles and narrows a map up to half of `side`; a pixel shuffle makes the last doubling.

    `shapes` are the (channels, side) of the maps that it reads. It starts from the last, and adds the others in.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], outputs: int, side: int, shuffle: int = 2) -> None:
        super().__init__()
        self.side = side
        channels, start = shapes[-1]
        target = math.ceil(side / shuffle)
        levels = 1 + max(0, math.ceil(math.log2(target / start)))
        self.sides = [min(target, start * 2**level) for level in range(levels)]
        widths = [min(256, max(32, min(channels, 1024) // 2 ** (level + 1))) for level in range(levels)]
        self.first = nn.Conv2d(channels, widths[0], 1)
        self.blocks = nn.ModuleList(map(conv, [widths[0], *widths], widths))
        self.levels = [min(range(levels), key=lambda level: abs(self.sides[level] - s)) for _, s in shapes[:-1]]
        reads = [widths[max(0, level - 1)] for level in self.levels]
        self.skips = nn.ModuleList(nn.Conv2d(c, width, 1) for (c, _), width in zip(shapes, reads, strict=False))
        self.last = nn.Conv2d(widths[-1], outputs * shuffle**2, 3 if shuffle > 1 else 1, padding="same")
        self.shuffle = nn.PixelShuffle(shuffle)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x = self.first(maps[-1])
        for level, (side, block) in enumerate(zip(self.sides, self.blocks, strict=True)):
            x = F.interpolate(x, side)
            for features, skip, at in zip(maps, self.skips, self.levels, strict=False):
                if at == level:
                    x = x + F.interpolate(skip(features), side)
            x = block(x)
        return self.shuffle(self.last(x))[:, :, : self.side, : self.side]


class Generator(nn.Module):
    """A generator turns vectors into pictures with values from 0 to 1."""

    def __init__(self, inputs: int, channels: int, side: int, width: int) -> None:
        super().__init__()
        self.spread = nn.Linear(inputs, 16 * width)
        self.decoder = Decoder([(width, 4)], channels, side)

    def forward(self, z: Tensor) -> Tensor:
        grid = self.spread(z).relu().unflatten(1, (4, 4, -1))  # (N, 4, 4, width)
        return self.decoder([grid.permute(0, 3, 1, 2)]).sigmoid()
