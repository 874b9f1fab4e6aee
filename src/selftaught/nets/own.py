"""A user's own network as a backbone."""

import copy
import runpy
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from selftaught.errors import UserError, require


class Pooled(nn.Module):
    """This wrapper gives one vector an image, from a module of vectors, tokens (B, T, D) or maps (B, D, H, W)."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.module(x))

    def pool(self, x: Tensor) -> Tensor:
        """Average the module's output over its tokens or pixels, if it has any."""
        return x if x.ndim == 2 else x.mean(1 if x.ndim == 3 else (2, 3))


def is_own(backbone: str | nn.Module | None) -> bool:
    """Tell whether the backbone is the user's own: a module, or `FILE.py:FUNCTION`."""
    return isinstance(backbone, nn.Module) or ".py:" in (backbone or "")


def own_backbone(backbone: str | nn.Module) -> Pooled:
    """Wrap a copy of a module, or the module that `FILE.py:FUNCTION` returns when called without arguments."""
    if isinstance(backbone, nn.Module):
        return Pooled(copy.deepcopy(backbone))
    make = from_file(backbone)
    try:
        module = make()
    except Exception as error:
        raise UserError(f"Calling {backbone} failed: {error!r}.") from error
    require(isinstance(module, nn.Module), f"{backbone} must return a torch.nn.Module.")
    return Pooled(module)


def from_file(address: str) -> Any:
    """Run the file of `FILE.py:NAME`, and return the object of that name."""
    file, _, name = address.rpartition(":")
    require(Path(file).is_file(), f"The file {file} does not exist.")
    try:
        names = runpy.run_path(file)
    except Exception as error:
        raise UserError(f"Running {file} failed: {error!r}.") from error
    require(name in names, f"{file} does not define {name}.")
    return names[name]
