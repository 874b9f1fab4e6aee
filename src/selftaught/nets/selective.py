"""SimCLR v2's ResNets: any width, with or without selective kernels (https://arxiv.org/abs/1903.06586)."""

import re

from torch import Tensor, nn

from selftaught.errors import require
from selftaught.nets.blocks import MeanPool, conv

NAME = re.compile(r"resnet(\d+)_(\d+(?:\.\d+)?)x(_sk)?")
EXAMPLES = ("resnet50_2x", "resnet50_1x_sk", "resnet152_3x_sk")
# Blocks in each stage. Depths 10, 18 and 34 have blocks of two convolutions, and the rest bottlenecks.
BASIC = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
BOTTLENECK = {14: (1, 1, 1, 1), 26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class SelectiveKernel(nn.Module):
    """This layer mixes two 3x3 branches, channel by channel, with weights that depend on the image."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = max(outputs // 16, 32)
        self.branches = conv(inputs, 2 * outputs, 3, stride)
        self.select = nn.Sequential(conv(outputs, narrow, 1), nn.Conv2d(narrow, 2 * outputs, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.branches(x).chunk(2, dim=1)
        for_first, for_second = self.select((first + second).mean((2, 3), keepdim=True)).chunk(2, dim=1)
        return second + (for_first - for_second).sigmoid() * (first - second)  # a softmax over the two


class Block(nn.Module):
    """A residual block has two convolutions, or three as a bottleneck. Its first 3x3 one may be selective."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, selective: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        reads = width if bottleneck else inputs
        middle = SelectiveKernel(reads, width, stride) if selective else conv(reads, width, 3, stride)
        last = conv(width, self.outputs, 1 if bottleneck else 3, relu=False)
        nn.init.zeros_(last.get_parameter("1.weight"))  # so that each block starts as its shortcut
        self.residual = nn.Sequential(*([conv(inputs, width, 1)] if bottleneck else []), middle, last)
        self.shortcut = nn.Sequential()
        if stride > 1 and selective:
            self.shortcut.append(nn.AvgPool2d(2, ceil_mode=True))
        if stride > 1 or inputs != self.outputs:
            self.shortcut.append(conv(inputs, self.outputs, 1, 1 if selective else stride, relu=False))

    def forward(self, x: Tensor) -> Tensor:
        return (self.residual(x) + self.shortcut(x)).relu_()


def resnet(name: str, channels: int, small_stem: bool) -> nn.Module:
    """Build the ResNet of a name such as `resnet152_3x_sk`. Selective kernels bring ResNet-D's stem and shortcuts."""
    match = NAME.fullmatch(name)
    assert match
    depth = int(match[1])
    base = round(64 * float(match[2]))
    selective = bool(match[3])
    depths = BASIC | BOTTLENECK
    require(depth in depths, f"{name}: the depth must be one of {', '.join(map(str, sorted(depths)))}.")
    require(8 <= base <= 256, f"{name}: the width must be from 0.125x to 4x.")
    if small_stem:
        stem = conv(channels, base, 3)
    elif selective:
        stem = nn.Sequential(conv(channels, base // 2, 3, 2), conv(base // 2, base // 2, 3), conv(base // 2, base, 3))
    else:
        stem = conv(channels, base, 7, 2)
    net = nn.Sequential(stem if small_stem else stem.append(nn.MaxPool2d(3, 2, 1)))
    inputs = base
    for number, blocks in enumerate(depths[depth]):
        net.append(stage := nn.Sequential())
        for place in range(blocks):
            block = Block(inputs, base * 2**number, 2 if number and not place else 1, depth in BOTTLENECK, selective)
            stage.append(block)
            inputs = block.outputs
    return net.append(MeanPool())
