"""Quicker 3x3 convolutions for CPUs. The weights, and so saved models, are unchanged."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from selftaught.convolution.narrow_maps import NarrowMaps
from selftaught.convolution.small_maps import SmallMaps
from selftaught.convolution.winograd import M, Winograd

# With AVX-512 the library's convolutions can outrun its matrix products twice over, which undoes most of the gain.
AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


class QuickConv2d(NarrowMaps):
    """This convolution picks its algorithm from the shapes, never from timings, so that runs repeat exactly."""

    def forward(self, x: Tensor) -> Tensor:
        if (x.device.type, x.ndim) != ("cpu", 4) or torch.compiler.is_compiling():
            return super().forward(x)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        count, channels, height, width = x.shape
        stride = self.stride[0]
        tiles = math.ceil(height / M) * math.ceil(width / M)
        # Transforming the kernels repays only over enough tiles, which are mostly filled. It needs fp32's digits.
        tiled = stride == 1 and height * width > 0.7 * tiles * M * M and count * tiles >= max(32, channels // 8)
        small = {torch.float32: 4 if AVX2 else 2, torch.bfloat16: 4 if self.out_channels >= 256 else 2}.get(dtype, 0)
        if AVX2 and dtype == torch.float32 and tiled:
            y = Winograd.apply(x, self.weight)
        elif max(height, width) <= small * stride and count >= 32:
            y = SmallMaps.apply(x.to(dtype), self.weight.to(dtype), stride)
        else:
            return super().forward(x)
        return y if self.bias is None else y + self.bias.to(dtype)[:, None, None]


@contextmanager
def quick_convolutions(net: nn.Module) -> Iterator[None]:
    """Inside this context, the network's wide 3x3 convolutions are `QuickConv2d`, and all are `NarrowMaps`."""
    kinds: dict[nn.Conv2d, type] = {
        conv: type(conv) for conv in net.modules() if isinstance(conv, nn.Conv2d) and not isinstance(conv, NarrowMaps)
    }
    for conv, kind in kinds.items():
        conv.__class__ = QuickConv2d if _plain_and_wide(conv) else _minding_narrow_maps(kind)
    try:
        yield
    finally:
        for conv, kind in kinds.items():
            conv.__class__ = kind


def _plain_and_wide(conv: nn.Conv2d) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1))
        and (conv.groups, conv.padding_mode, conv.stride[0]) == (1, "zeros", conv.stride[1])
        and min(conv.in_channels, conv.out_channels) >= 64
    )


@functools.cache
def _minding_narrow_maps(kind: type) -> type:
    return type(kind.__name__, (NarrowMaps, kind), {})
