"""Heads: stacks of linear layers, described by plain data so that a saved model can rebuild them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Layer:
    """A linear map, then batch norm (`plain` learns no scale or shift; `none` has a bias instead), then ReLU."""

    width: int
    norm: Literal["learned", "plain", "none"] = "learned"
    relu: bool = True
    smooth: bool = False  # GELU in place of ReLU


class Head(nn.ModuleList):
    def __init__(self, inputs: int, layers: Sequence[Layer] = ()) -> None:
        super().__init__()
        self.layers, self.width = tuple(layers), inputs
        for layer in layers:
            block = nn.Sequential(nn.Linear(self.width, layer.width, bias=layer.norm == "none"))
            if layer.norm != "none":
                block.append(nn.BatchNorm1d(layer.width, affine=layer.norm == "learned"))
            if layer.relu:
                block.append(nn.GELU() if layer.smooth else nn.ReLU(inplace=True))
            self.append(block)
            self.width = layer.width

    def forward(self, x: Tensor) -> Tensor:
        """From (batch, inputs), or from (views, batch, inputs) with batch norm seeing each view on its own."""
        if x.ndim == 3:
            return torch.stack([self(view) for view in x])
        for block in self:
            x = block(x)
        return x


def predictor(width: int, hidden: int) -> Head:
    """From one view's projection to another's."""
    return Head(width, [Layer(hidden), Layer(width, norm="none", relu=False)])
