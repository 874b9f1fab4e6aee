"""3x3 convolution of small maps, as a few matrix products that leave the padding out.

On a 2x2 map, five taps in nine fall on the padding, and the library's kernels have no long rows to work along.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

Index = tuple[int, int | slice]


def _runs(x: Tensor, stride: int) -> Iterator[tuple[Index, Index, Index]]:
    """Yield, for each output pixel and kernel row, that pixel, the inputs that the row covers, and its taps."""
    _, height, width, _ = x.shape
    for y, column, tap in product(range(0, height, stride), range(0, width, stride), range(3)):
        if 0 <= y + tap - 1 < height:
            left, right = max(column - 1, 0), min(column + 2, width)
            taps = slice(left - column + 1, right - column + 1)
            yield (y // stride, column // stride), (y + tap - 1, slice(left, right)), (tap, taps)


def _at(x: Tensor, index: Index) -> Tensor:
    """Return a matrix within (N, H, W, C), without a copy."""
    return x[:, index[0], index[1]].view(len(x), -1)


class SmallMaps(torch.autograd.Function):
    """This function computes a 3x3 convolution with padding 1, and its gradients, one output pixel at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        x, weight = (tensor.permute(0, 2, 3, 1).contiguous() for tensor in (x, weight))
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        y = x.new_zeros(len(x), -(-x.shape[1] // stride), -(-x.shape[2] // stride), len(weight))
        for pixel, inputs, taps in _runs(x, stride):
            _at(y, pixel).addmm_(_at(x, inputs), _at(weight, taps).T)
        return y.permute(0, 3, 1, 2).detach()  # autograd forbids changing a view made here in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        gradient = gradient.permute(0, 2, 3, 1).contiguous()
        for_x, for_weight = torch.zeros_like(x), torch.zeros_like(weight)
        for pixel, inputs, taps in _runs(x, ctx.stride):
            _at(for_x, inputs).addmm_(_at(gradient, pixel), _at(weight, taps))
            _at(for_weight, taps).addmm_(_at(gradient, pixel).T, _at(x, inputs))
        return for_x.permute(0, 3, 1, 2), for_weight.permute(0, 3, 1, 2), None
