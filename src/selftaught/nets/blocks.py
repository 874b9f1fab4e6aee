"""Parts that the convolutional networks share."""

from torch import Tensor, nn


def conv(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, *, pool: bool = False, relu: bool = True
) -> nn.Sequential:
    """Return a convolution, an optional max-pool, batch norm and an optional ReLU, in that order."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        *[nn.MaxPool2d(2, ceil_mode=True)] * pool,
        nn.BatchNorm2d(outputs),
        *[nn.ReLU(inplace=True)] * relu,
    )


class MeanPool(nn.Module):
    """This layer averages a map (N, C, H, W) to a vector (N, C)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))
