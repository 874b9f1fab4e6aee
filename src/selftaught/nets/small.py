"""Two small networks for small images and short runs."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class MeanPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def _layer(inputs: int, outputs: int, stride: int = 1, pool: bool = False) -> nn.Sequential:
    pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pool else []
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def tiny(channels: int, first: int = 32) -> nn.Module:
    a, b, c, d = (first * 2**stage for stage in range(4))
    return nn.Sequential(_layer(channels, a, 2), _layer(a, b, 2), _layer(b, c), _layer(c, d, 2), MeanPool())


def resnet9(channels: int) -> nn.Module:
    return nn.Sequential(
        _layer(channels, 64),
        _layer(64, 128, pool=True),
        Residual(_layer(128, 128), _layer(128, 128)),
        _layer(128, 256, pool=True),
        _layer(256, 512, pool=True),
        Residual(_layer(512, 512), _layer(512, 512)),
        MeanPool(),
    )


SMALL: dict[str, Callable[[int], nn.Module]] = {"tiny": tiny, "resnet9": resnet9}
SMALL |= {f"tiny_{width:g}x": partial(tiny, first=int(32 * width)) for width in (0.25, 0.5, 2, 4)}
