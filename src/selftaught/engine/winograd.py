"""3x3 convolution by Winograd's minimal filtering (Lavin and Gray, https://arxiv.org/abs/1509.09308).

An m x m tile of outputs takes (m + 2)^2 products for each pair of channels, where direct convolution takes 9 m^2: a
quarter as many at m = 4. The weights, and so saved models, are unchanged.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}  # where the polynomials are evaluated, besides infinity
CHUNK = 512  # tiles transformed at once, so that they stay in the cache


@cache
def _transforms(m: int) -> tuple[Tensor, Tensor, Tensor]:
    """Toom-Cook matrices for flattened input tiles, kernels and output tiles; each has (m + 2)^2 rows."""

    def evaluation(terms: int) -> Tensor:
        powers = torch.vander(torch.tensor(POINTS[m], dtype=torch.double), terms, increasing=True)
        return torch.cat([powers, torch.eye(terms, dtype=torch.double)[-1:]])

    inputs, kernels, outputs = evaluation(m + 2).inverse().T.contiguous(), evaluation(3), evaluation(m)
    return inputs.kron(inputs).float(), kernels.kron(kernels).float(), outputs.kron(outputs).float()


def _each(transform: Tensor, tiles: Tensor) -> Tensor:
    """Many small products, each on one block of memory, beat a single wide one."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _tiles(x: Tensor, m: int, margin: int, transform: Tensor) -> Tensor:
    """(N, H, W, C) to ((m + 2)^2, tiles, C): each m x m tile, with a margin around it, transformed."""
    below, right = -x.shape[1] % m + margin, -x.shape[2] % m + margin
    x = F.pad(x, (0, 0, margin, right, margin, below)) if below or right else x
    side = m + 2 * margin
    tiles = x.unfold(1, side, m).unfold(2, side, m).movedim(3, -1).reshape(-1, side * side, x.shape[3])
    return _each(transform, tiles).transpose(0, 1)


def _convolve(x: Tensor, kernels: Tensor, m: int, other: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Correlate `x` (N, H, W, C) with `kernels` (3, 3, C, K); and, from the same tiles, with `other` (N, H, W, K)."""
    for_inputs, for_kernels, for_outputs = _transforms(m)
    (count, height, width, channels), outputs = x.shape, kernels.shape[3]
    rows, columns = math.ceil(height / m), math.ceil(width / m)
    weights = (for_kernels @ kernels.reshape(9, -1)).view(-1, channels, outputs)
    result = x.new_empty(count, rows, m, columns, m, outputs)
    total = weights[:, :0] if other is None else torch.zeros_like(weights)
    images = math.ceil(CHUNK / (rows * columns))
    for part in (slice(start, start + images) for start in range(0, count, images)):
        tiles = _tiles(x[part], m, 1, for_inputs)
        products = (tiles @ weights).transpose(0, 1)
        result[part] = _each(for_outputs.T, products).view(-1, rows, columns, m, m, outputs).transpose(2, 3)
        if other is not None:
            total.baddbmm_(tiles.mT, _tiles(other[part], m, 0, for_outputs))
    whole = result.view(count, rows * m, columns * m, outputs)
    return whole[:, :height, :width].contiguous(), for_kernels.T @ total.flatten(1)


class Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, m: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.m = m
        y, _ = _convolve(x.permute(0, 2, 3, 1), weight.permute(2, 3, 1, 0), m)
        return y.permute(0, 3, 1, 2).detach()  # autograd forbids changing a view made here in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        mirrored = weight.permute(2, 3, 0, 1).flip(0, 1)
        for_x, for_weight = _convolve(gradient.permute(0, 2, 3, 1), mirrored, ctx.m, x.permute(0, 2, 3, 1))
        return for_x.permute(0, 3, 1, 2), for_weight.view(mirrored.shape).flip(0, 1).permute(2, 3, 0, 1), None


class WinogradConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        # A rule of shapes, not of timings, so that runs repeat exactly.
        count, _, height, width = x.shape
        m = 2 if height == width == 2 else 4
        tiles = math.ceil(height / m) * math.ceil(width / m)
        repays = height * width > 0.7 * tiles * m * m and count * tiles >= 32
        if not repays or x.device.type != "cpu" or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return super().forward(x)
        y = Winograd.apply(x, self.weight, m)
        return y if self.bias is None else y + self.bias[:, None, None]


@contextmanager
def winograd(net: nn.Module) -> Iterator[None]:
    """Inside, the network's plain, wide 3x3 convolutions use it wherever it is faster."""
    chosen = [
        conv
        for conv in net.modules()
        if type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
        and (conv.groups, conv.padding_mode) == (1, "zeros")
        and min(conv.in_channels, conv.out_channels) >= 64
    ]
    for conv in chosen:
        conv.__class__ = WinogradConv2d
    try:
        yield
    finally:
        for conv in chosen:
            conv.__class__ = nn.Conv2d
