"""Convolutions of maps that are narrower than their stride or padding, kept out of bf16 on CPUs.

There oneDNN's bf16 kernels sum uninitialised memory into the gradient of the weights. Its fp32 kernels are right.
"""

from typing import Any

import torch
from torch import Tensor, nn


class NarrowMaps(nn.Conv2d):
    """This mixin makes any kind of `Conv2d` compute narrow maps in fp32."""

    def forward(self, input: Tensor, *more: Any, **named: Any) -> Tensor:
        narrow = min(input.shape[-2:]) < max(*self.stride, max(self.kernel_size) // 2)
        if not (narrow and input.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(input, *more, **named)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float(), *more, **named).to(torch.get_autocast_dtype("cpu"))
