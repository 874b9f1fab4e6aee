"""3x3 convolution by Winograd's minimal filtering (Lavin and Gray, https://arxiv.org/abs/1509.09308).

A 4x4 tile of outputs takes 36 products for each pair of channels, where direct convolution takes 144.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

M = 4  # the side of a tile of outputs
POINTS = (0, 1, -1, 2, -0.5)  # where the polynomials are evaluated, besides infinity
CHUNK = 256  # tiles transformed at once, so that they stay in the cache


def _evaluation(terms: int) -> Tensor:
    powers = torch.vander(torch.tensor(POINTS, dtype=torch.double), terms, increasing=True)
    return torch.cat([powers, torch.eye(terms, dtype=torch.double)[-1:]])


# Toom-Cook matrices for flattened input tiles, kernels and output tiles; each has 36 rows.
FOR_INPUTS, FOR_KERNELS, FOR_OUTPUTS = (
    matrix.kron(matrix).float()
    for matrix in (_evaluation(M + 2).inverse().T.contiguous(), _evaluation(3), _evaluation(M))
)


def _each(transform: Tensor, tiles: Tensor) -> Tensor:
    """Many small products, each on one block of memory, beat a single wide one."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _tiles(x: Tensor, margin: int, transform: Tensor) -> Tensor:
    """Cut (N, H, W, C) into tiles with a margin, and transform them to (36, tiles, C)."""
    below, right = -x.shape[1] % M + margin, -x.shape[2] % M + margin
    x = F.pad(x, (0, 0, margin, right, margin, below)) if below or right else x
    side = M + 2 * margin
    tiles = x.unfold(1, side, M).unfold(2, side, M).movedim(3, -1).reshape(-1, side * side, x.shape[3])
    return _each(transform, tiles).transpose(0, 1)


def _convolve(x: Tensor, weights: Tensor, other: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Correlate `x` (N, H, W, C) with `weights` (36, C, K); and, from the same tiles, with `other` (N, H, W, K)."""
    count, height, width, _ = x.shape
    outputs = weights.shape[2]
    rows, columns = math.ceil(height / M), math.ceil(width / M)
    result = x.new_empty(count, rows, M, columns, M, outputs)
    total = x.new_empty(0 if other is None else weights.shape)
    images = math.ceil(CHUNK / (rows * columns))
    for part in (slice(start, start + images) for start in range(0, count, images)):
        tiles = _tiles(x[part], 1, FOR_INPUTS)
        products = (tiles @ weights).transpose(0, 1)
        result[part] = _each(FOR_OUTPUTS.T, products).view(-1, rows, columns, M, M, outputs).transpose(2, 3)
        if other is not None:
            total.baddbmm_(tiles.mT, _tiles(other[part], 0, FOR_OUTPUTS), beta=float(part.start > 0))
    return result.view(count, rows * M, columns * M, outputs)[:, :height, :width].contiguous(), total


class Winograd(torch.autograd.Function):
    """This function computes a 3x3 convolution with stride and padding 1, and its gradients, tile by tile."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        kernels = weight.permute(0, 2, 3, 1).flatten(1, 2)  # (K, 9, C), as they lie in memory
        ctx.save_for_backward(x, kernels)
        y, _ = _convolve(x.permute(0, 2, 3, 1), _each(FOR_KERNELS, kernels).permute(1, 2, 0))
        return y.permute(0, 3, 1, 2).detach()  # autograd forbids changing a view made here in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, kernels = ctx.saved_tensors
        mirrored = FOR_KERNELS.flip(1)
        weights = _each(mirrored, kernels).transpose(0, 1)
        for_x, total = _convolve(gradient.permute(0, 2, 3, 1), weights, x.permute(0, 2, 3, 1))
        for_kernels = _each(mirrored.T, total.transpose(0, 1)).unflatten(1, (3, 3))
        return for_x.permute(0, 3, 1, 2), for_kernels.permute(0, 3, 1, 2)
