"""Two small networks for small images and short runs."""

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


def tiny(channels: int) -> nn.Module:
    return nn.Sequential(_layer(channels, 32, 2), _layer(32, 64, 2), _layer(64, 128), _layer(128, 256, 2), MeanPool())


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


SMALL = {"tiny": tiny, "resnet9": resnet9}
