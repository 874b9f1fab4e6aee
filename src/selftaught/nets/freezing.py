"""Training a part of a vision transformer: its last blocks, and low-rank changes (LoRA) to the others' attention.

A frozen weight is a buffer that is not saved. So no optimiser, moving average or checkpoint holds it, in the network
or in any copy that a method makes of it, and the backward pass stops at the first weight that learns.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.errors import require

AFTER_BLOCKS = ("norm", "attn_pool", "fc_norm")  # as timm names what turns the last block's tokens into features


class LowRank(nn.Module):
    """This is a frozen linear layer plus the product of two thin matrices, which starts at zero."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        down = torch.randn(rank, frozen.in_features) / frozen.in_features**0.5  # on the CPU, so devices draw alike
        self.down = nn.Parameter(down.to(frozen.weight))
        self.up = nn.Parameter(frozen.weight.new_zeros(frozen.out_features, rank))

    @property
    def weight(self) -> Tensor:
        """This is the whole matrix. Some of timm's attention layers read it, and never call the layer."""
        return self.frozen.weight + self.up @ self.down

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + F.linear(F.linear(x, self.down), self.up)


def freeze(vit: Any, last_blocks: int, rank: int) -> None:
    """Freeze all that comes before the `last_blocks`. With a `rank`, the frozen blocks' attention gets LoRA."""
    depth = len(vit.blocks)
    require(last_blocks <= depth, f"last_blocks is {last_blocks}, but this backbone has only {depth} blocks.")
    early, late = vit.blocks[: depth - last_blocks], vit.blocks[depth - last_blocks :]
    after = (part for name, part in vit.named_children() if name in AFTER_BLOCKS)
    learning = {module for part in (*late, *after) for module in part.modules()}
    for module in vit.modules():
        if module not in learning:
            weights = dict(module.named_parameters(recurse=False))
            module.frozen_names = list(weights)
            for name, weight in weights.items():
                delattr(module, name)
                module.register_buffer(name, weight.detach(), persistent=False)
    for block in early if rank else ():
        layers = {name: layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}
        attention = [name for name in layers if name.startswith("attn.")]
        require(attention, "This backbone's blocks have no attention layers of their own. Use last_blocks alone.")
        for name in attention:
            block.set_submodule(name, LowRank(layers[name], rank))


@torch.no_grad()
def merge(net: nn.Module) -> None:
    """Undo `freeze`, and add what LoRA learned to the weights. A network that was never frozen stays as it is."""
    for path, module in list(net.named_modules()):
        if isinstance(module, LowRank):
            module.frozen.weight.copy_(module.weight)
            net.set_submodule(path, module.frozen)
        for name in vars(module).pop("frozen_names", ()):
            setattr(module, name, nn.Parameter(module.get_buffer(name)))
