"""Two small networks for small images and short runs."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from selftaught.nets.blocks import MeanPool, conv


class Residual(nn.Sequential):
    """This block adds its input to the output of its layers."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def tiny(channels: int, first: int = 32) -> nn.Module:
    """Build four convolutions, whose width starts at `first` and doubles each time."""
    a, b, c, d = (first * 2**stage for stage in range(4))
    return nn.Sequential(
        conv(channels, a, stride=2), conv(a, b, stride=2), conv(b, c), conv(c, d, stride=2), MeanPool()
    )


def resnet9(channels: int) -> nn.Module:
    """Build a ResNet of eight convolutions, with 512 features."""
    return nn.Sequential(
        conv(channels, 64),
        conv(64, 128, pool=True),
        Residual(conv(128, 128), conv(128, 128)),
        conv(128, 256, pool=True),
        conv(256, 512, pool=True),
        Residual(conv(512, 512), conv(512, 512)),
        MeanPool(),
    )


SMALL: dict[str, Callable[[int], nn.Module]] = {"tiny": tiny, "resnet9": resnet9}
SMALL |= {f"tiny_{width:g}x": partial(tiny, first=int(32 * width)) for width in (0.25, 0.5, 2, 4)}
