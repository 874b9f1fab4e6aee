"""A user's own network as a backbone."""

import copy
import runpy
from pathlib import Path

from torch import Tensor, nn

from selftaught.errors import UserError, require


class Pooled(nn.Module):
    """One vector an image, from a module that returns vectors, tokens (B, T, D) or a map (B, D, H, W)."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        x = self.module(x)
        return x if x.ndim == 2 else x.mean(1 if x.ndim == 3 else (2, 3))


def is_own(backbone: str | nn.Module | None) -> bool:
    return isinstance(backbone, nn.Module) or ".py:" in (backbone or "")


def own_backbone(backbone: str | nn.Module) -> Pooled:
    """From a module, which is copied, or from `FILE.py:FUNCTION`, a function without arguments that returns one."""
    if isinstance(backbone, nn.Module):
        return Pooled(copy.deepcopy(backbone))
    file, _, name = backbone.rpartition(":")
    require(Path(file).is_file(), f"The backbone's file {file} does not exist.")
    try:
        module = runpy.run_path(file)[name]()
    except Exception as error:
        raise UserError(f"Calling {name}() from {file} failed: {error!r}.") from error
    require(isinstance(module, nn.Module), f"{name}() in {file} must return a torch.nn.Module.")
    return Pooled(module)
