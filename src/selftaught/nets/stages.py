"""A backbone's feature maps, stage by stage."""

from typing import Any

from torch import Tensor, nn

from selftaught.errors import require
from selftaught.nets.own import Pooled
from selftaught.nets.pooling import average_to

MOST_VALUES = 1024  # that a stage's map is pooled to, unless it has more channels than that


def feature_maps(backbone: Any, x: Tensor, up_to: int | None = None) -> list[Tensor]:
    """Return the map (N, C, H, W) after each stage, or the first `up_to`. A transformer's stages are its blocks."""
    if isinstance(backbone, Pooled):  # of a user's module, only the output is known
        output = backbone.module(x)
        return [output if output.ndim == 4 else backbone.pool(output)[:, :, None, None]]
    if isinstance(backbone, nn.Sequential):
        return [x := stage(x) for stage in list(backbone)[:-1][:up_to]]
    require(hasattr(backbone, "forward_intermediates"), "This backbone does not show its stages. Choose another.")
    indices = list(range(up_to)) if up_to else None
    return backbone.forward_intermediates(x, indices=indices, stop_early=bool(up_to), intermediates_only=True)


def output_and_maps(backbone: Any, x: Tensor, stages: list[int] | None = None) -> tuple[Tensor, list[Tensor]]:
    """Return the backbone's vectors, and the maps of all its stages or of these, counted from 0, from one pass."""
    if isinstance(backbone, Pooled | nn.Sequential):
        maps = feature_maps(backbone, x)
        return maps[-1].mean((2, 3)), [maps[stage] for stage in stages or range(len(maps))]
    if not hasattr(backbone, "forward_intermediates"):
        output = backbone(x)
        return output, [output[:, :, None, None]]
    last, maps = backbone.forward_intermediates(x, indices=stages)
    return backbone.forward_head(last.clone()), maps  # a head may work in place


def output_and_stages(backbone: Any, x: Tensor) -> list[Tensor]:
    """Return the backbone's vectors, and then each stage's, from one pass."""
    output, maps = output_and_maps(backbone, x)
    return [output, *map(pooled, maps)]


def grid_for(channels: int, side: int) -> int:
    """Return the side, 4, 2 or 1, of the finest grid that pools such a map to few enough values."""
    return next(grid for grid in (4, 2, 1) if grid == 1 or (channels * grid**2 <= MOST_VALUES and grid <= side))


def pooled(features: Tensor) -> Tensor:
    """Pool a map to a vector. An early one keeps a coarse grid, since its units see too little to be averaged."""
    return average_to(features, grid_for(*features.shape[1:3])).flatten(1)
