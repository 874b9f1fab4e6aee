"""The features of an image's patches, which anomaly detection and segmentation from a few masks read."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import Files
from selftaught.data.pixels import Shape
from selftaught.errors import require
from selftaught.model.answers import Embeddings
from selftaught.model.inference import collect
from selftaught.model.network import Model
from selftaught.nets.narrow import in_bf16
from selftaught.nets.stages import feature_maps


def stages_at(model: Model, depths: Sequence[float]) -> tuple[int, ...]:
    """Return the backbone's stages, counted from 0, that lie at these shares of its depth."""
    shapes = model.map_shapes(model.preprocessing.size)
    require(
        len(shapes) > 1 or shapes[0][1] > 1, "This backbone returns no feature map, so it cannot say where things are."
    )
    return tuple(sorted({math.ceil(depth * len(shapes)) - 1 for depth in depths}))


def patch_maps(model: Model, x: Tensor, stages: Sequence[int], narrow: bool = False) -> list[Tensor]:
    """Return the maps (B, channels, H, W) of these stages on the grid of the first, with each patch standardised.

    The images `x` run from 0 to 1. Later stages are not computed. `narrow` runs the backbone in bf16.
    """
    with in_bf16(model.device) if narrow else nullcontext():
        maps = feature_maps(model.backbone, model.prepare(x), max(stages) + 1)
    return on_one_grid([standardised(maps[stage].float()) for stage in stages])


def standardised(features: Tensor) -> Tensor:
    """Give each patch of a map (B, C, H, W) a mean of 0 and a variance of 1."""
    return F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)


def on_one_grid(maps: list[Tensor]) -> list[Tensor]:
    """Resize the maps to the grid of the first."""
    grid = maps[0].shape[2:]
    return [each if each.shape[2:] == grid else F.interpolate(each, grid, mode="bilinear") for each in maps]


def smoothed(maps: Tensor) -> Tensor:
    """Blend each place of the maps (B, C, H, W) with the 3 x 3 around it."""
    return (maps + 2 * F.avg_pool2d(maps, 3, stride=1, padding=1, count_include_pad=False)) / 3


def through_cache(
    model: Model, parts: Sequence[Files], function: Callable[[Tensor], Tensor], width: int, name: str, shape: Shape
) -> Iterator[Embeddings]:
    """Yield, for each part of some files, the `width` numbers that `function` gives for each image, read at `shape`.

    In the feature cache, `name` tells the function from the model's others.
    """
    key = model.cache_key()
    blocks = {f"{key} {name} {shape}": width} if key else {}
    read = partial(model.preprocessing.pixels.read, side=shape)
    batch_size = max(1, model.batch_size() * model.preprocessing.size**2 // math.prod(shape))
    for files in parts:
        yield collect(files, read, lambda x: model.features([x], function).flatten(1), batch_size, width, blocks)
