"""Heads: stacks of linear layers, described by plain data so that a saved model can rebuild them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Layer:
    """A layer is a linear map, batch norm and ReLU. A `plain` norm learns no scale or shift; `none` has a bias."""

    width: int
    norm: Literal["learned", "plain", "none"] = "learned"
    relu: bool = True
    smooth: bool = False  # GELU in place of ReLU


class Head(nn.ModuleList):
    """A head is a stack of `Layer`s, whose output has `width` values. Without layers it is the identity."""

    def __init__(self, inputs: int, layers: Sequence[Layer] = ()) -> None:
        super().__init__()
        self.layers = tuple(layers)
        self.width = inputs
        for layer in layers:
            block = nn.Sequential(nn.Linear(self.width, layer.width, bias=layer.norm == "none"))
            if layer.norm != "none":
                block.append(nn.BatchNorm1d(layer.width, affine=layer.norm == "learned"))
            if layer.relu:
                block.append(nn.GELU() if layer.smooth else nn.ReLU(inplace=True))
            self.append(block)
            self.width = layer.width

    def forward(self, x: Tensor) -> Tensor:
        """The input is (batch, inputs), or (views, batch, inputs), in which batch norm sees each view alone."""
        if x.ndim == 3:
            return torch.stack([self(view) for view in x])
        for block in self:
            x = block(x)
        return x


def predictor(width: int, hidden: int) -> Head:
    """Return a two-layer head that predicts one view's projection from another's."""
    return Head(width, [Layer(hidden), Layer(width, norm="none", relu=False)])
