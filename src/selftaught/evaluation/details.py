"""This module tells whether two images that look alike from afar differ only as saving and resizing make them."""

from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

LEVEL = 1 / 255
RINGING = 0.2  # the most that JPEG adds beside an edge, at usual qualities
OWN_GRAIN = 0.09  # lossy saving stays below this, and two unrelated textures come to 0.5
OWN_NOISE = 0.028  # likewise, as a deviation


def same_details(a: Tensor, b: Tensor) -> Tensor:
    """Tell for each pair of images (P, C, S, S), from 0 to 1, whether one could be a copy of the other."""
    grain = _own_grain(a.mean(1, keepdim=True), b.mean(1, keepdim=True))
    return ~_marked(a, b) & (grain < OWN_GRAIN) & (_own_noise(a, b) < OWN_NOISE**2)


def _marked(a: Tensor, b: Tensor) -> Tensor:
    """Tell whether the two differ in one place, as by a crack or a stain.

    Resizing changes the edges that both have, JPEG also rings around those, and its noise lies everywhere.
    """
    difference = a - b
    difference = difference - difference.mean((2, 3), keepdim=True)  # (P, C, S, S)
    sizes = difference.abs().flatten(1)
    noise = torch.minimum(sizes.mean(1), 1.5 * sizes.median(1).values).view(-1, 1, 1, 1)  # a moved outline is no noise
    edges = torch.minimum(_local_range(a), _local_range(b))  # (P, 1, S, S)
    nearby = _local_max(edges, 11)
    outline = (nearby - 6 * noise).relu()
    along = (difference.abs() * outline).mean((1, 2, 3)) / (outline.mean((1, 2, 3)) + 1e-9)  # (P,)
    ringing = torch.minimum(0.5 * outline, 12 * along.view(-1, 1, 1, 1)).clamp(max=RINGING)
    sharp = difference.abs() > 0.5 * edges + ringing + 5 * noise + 4 * LEVEL
    broad = _blur(difference, 5).abs() > 0.15 * nearby + 4 * noise + 4 * LEVEL
    return (sharp | broad).flatten(1).any(1)


def _own_grain(a: Tensor, b: Tensor) -> Tensor:
    """Return the share of fine texture that each of two grey images has and the other lacks.

    A copy may lose texture or gain some. Only two different photographs each have much of their own.
    """
    a, b = (_blur(x, 3) - _blur(x, 7) for x in (a, b))
    weight = 1 / (_blur(a**2 + b**2, 7) + 2 * LEVEL**2)  # so that a shared outline does not outweigh the surface
    in_a, in_b, shared = ((weight * product).mean((1, 2, 3)) for product in (a * a, b * b, a * b))
    return torch.minimum(in_a, in_b) - shared


def _own_noise(a: Tensor, b: Tensor) -> Tensor:
    """Return the variance of the finest detail that each image has and the other lacks, however bold their pattern."""
    a, b = (x - _blur(x, 3) for x in (a, b))
    in_a, in_b, shared = (product.mean((2, 3)) for product in (a * a, b * b, a * b))  # (P, C) each
    return (torch.minimum(in_a, in_b) - shared).mean(1)


def _local_range(x: Tensor) -> Tensor:
    """Return the largest change in any channel within two pixels, as (P, 1, S, S)."""
    return (_local_max(x, 5) + _local_max(-x, 5)).amax(1, keepdim=True)


def _local_max(x: Tensor, width: int) -> Tensor:
    return _slide(x, width, torch.maximum)


def _blur(x: Tensor, width: int) -> Tensor:
    return _slide(x, width, torch.add) / width**2


def _slide(x: Tensor, width: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combine the pixels of the square around each. On a CPU, shifted slices are far quicker than pooling."""
    side = x.shape[-1]
    x = F.pad(x, (width // 2,) * 4, mode="replicate")
    for axis in (2, 3):
        x = reduce(combine, (x.narrow(axis, start, side) for start in range(width)))
    return x
