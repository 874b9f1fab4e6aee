"""Running a frozen backbone in bf16, which is two to three times as quick where the device has that type."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MOST_TOKENS = 600  # with more, the table of attention no longer fits a CPU's cache


@contextmanager
def in_bf16(device: torch.device) -> Iterator[None]:
    """Inside the block, matrix products run in bf16. Sums along the residual stream, and norms, stay in fp32."""
    with torch.autocast(device.type, torch.bfloat16), _PlainAttention():
        yield


class _PlainAttention(TorchFunctionMode):
    """On a CPU, two plain products in bf16 take half the time of the fused attention."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or len(args) != 3 or any(map(_is_set, kwargs.values())):
            return func(*args, **kwargs)
        queries, keys, values = args  # each (B, heads, tokens, width)
        if not queries.is_cpu or keys.shape[-2] > MOST_TOKENS:
            return func(*args)
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        return scores.softmax(-1) @ values


def _is_set(option: Any) -> bool:
    return isinstance(option, Tensor) or bool(option)
