"""This module finds the pairs of images whose coarse thumbnails agree, under any flip or quarter turn."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import sample_rows

SYMMETRIES = 8
TOLERANCE = 0.2  # thumbnails of copies differ by less than this share of their contrast
IDENTICAL = 1e-6  # thumbnails that are closer than this differ only by rounding
BLOCK = 512
FREQUENCIES = 6  # along each side, of which an invariant is made
AXES = 30  # numbers in an invariant


def fingerprint(x: Tensor) -> Tensor:
    """Shrink images (N, C, S, S) from 0 to 1 to thumbnails (N, C, s, s) on the CPU, of some 300 numbers each."""
    return F.adaptive_avg_pool2d(x.cpu(), min(x.shape[2], max(6, math.isqrt(300 // x.shape[1]))))


def turned(x: Tensor, symmetry: int) -> Tensor:
    """Return the images (..., S, S) under one of the eight flips and quarter turns, of which 0 changes nothing."""
    x = x.mT if symmetry & 4 else x
    return x.flip([axis for axis in (-1, -2) if symmetry & -axis])


def frequencies(x: Tensor, count: int) -> Tensor:
    """Return the lowest terms (..., count, count) of the orthonormal cosine transform of images (..., S, S)."""
    side = x.shape[-1]
    waves = torch.outer(torch.arange(side) + 0.5, torch.arange(min(count, side)) * math.pi / side)  # (S, count)
    basis = F.normalize(waves.cos(), dim=0)
    return ((x @ basis).mT @ basis).mT


def reaches(first: Tensor, second: Tensor, closer: float = 2) -> tuple[Tensor, Tensor]:
    """Return how far from each thumbnail a copy can lie, as a root mean square difference.

    Where all images look alike, as aligned parts on a belt do, a copy must be so many times `closer` than they are.
    """
    limit = _close_distance(first if len(first) >= len(second) else second) / closer

    def reach(prints: Tensor) -> Tensor:
        variances = [(x - x.mean((2, 3), keepdim=True)).square().mean((1, 2, 3)) for x in prints.split(BLOCK)]
        return (TOLERANCE * torch.cat(variances).sqrt()).clamp(max=limit) + IDENTICAL

    own = reach(first)
    return own, own if second is first else reach(second)


def nearby(first: Tensor, second: Tensor, reach: Tensor) -> Iterator[Tensor]:
    """Yield pairs of rows (2, P) that include all whose thumbnails, turned in any way, lie within the first's `reach`.

    If the two are one tensor, each pair comes in one order only.
    """
    a, b = _invariants(first, second)  # (N, AXES) and (M, AXES)
    leading = b[:, :3].T.contiguous()  # (3, M)
    # A product of these is the squared distance less the squared reach, with room for its own rounding.
    left = torch.column_stack([-2 * a, 0.99999 * a.square().sum(1) - reach.square(), torch.ones(len(a))])
    right = torch.column_stack([b, torch.ones(len(b)), 0.99999 * b.square().sum(1)])
    waiting = torch.ones(len(b), dtype=torch.bool)
    for rows in _cells(a[:, :3], torch.arange(len(a))):
        low, high = a[rows, :3].T.aminmax(dim=1, keepdim=True)  # (3, 1) each
        outside = (leading - leading.clamp(low, high)).square().sum(0)  # (M,)
        close = (waiting & (outside <= reach[rows].max() ** 2)).nonzero()[:, 0]
        for columns in close.split(4 * BLOCK):
            excess = right[columns] @ left[rows].T  # (columns, rows)
            some = (excess.amin(1) <= 0).nonzero()[:, 0]
            j, i = (excess[some] <= 0).nonzero().T
            yield torch.stack([rows[i], columns[some[j]]])
        waiting[rows if second is first else []] = False


def closest_turn(a: Tensor, b: Tensor, symmetries: int) -> tuple[Tensor, Tensor]:
    """Return the least distance of each pair of thumbnails (P, C, s, s), and the symmetry of `b` that gives it."""
    distances = torch.stack([(a - turned(b, n)).flatten(1).norm(dim=1) for n in range(symmetries)])  # (symmetries, P)
    least, symmetry = distances.min(0)
    return least / math.sqrt(a.shape[1:].numel()), symmetry


def _invariants(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return vectors that no flip or turn changes, and that are never further apart than their thumbnails."""

    def magnitudes(x: Tensor) -> Tensor:
        terms = frequencies(x, FREQUENCIES).abs()  # a flip changes only signs
        upper = torch.ones(terms.shape[2:], dtype=torch.bool).triu()
        ordered = torch.where(upper, terms.maximum(terms.mT), terms.minimum(terms.mT))  # a transposition swaps two
        return ordered.flatten(1) / math.sqrt(x.shape[1:].numel())

    sample = magnitudes(first[sample_rows(len(first), 2048)])
    mean = sample.mean(0)
    axes = torch.linalg.svd((sample - mean).double(), full_matrices=False).Vh[:AXES].T.float()

    def projected(prints: Tensor) -> Tensor:
        return torch.cat([(magnitudes(block) - mean) @ axes for block in prints.split(BLOCK)])

    own = projected(first)
    return own, own if second is first else projected(second)


def _cells(points: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Halve the rows along their widest axis until each part is a block of points that lie close together."""
    if len(rows) <= BLOCK:
        yield rows
        return
    values = points[rows]
    for half in rows[values[:, values.std(0).argmax()].argsort()].chunk(2):
        yield from _cells(points, half)


def _close_distance(prints: Tensor) -> float:
    """Return the distance within which the closest 2% of the pairs lie."""
    sample = prints[sample_rows(len(prints), 512)].flatten(1)
    distances = torch.pdist(sample).sort().values / math.sqrt(sample.shape[1])
    distances = distances[distances > IDENTICAL]
    rank = max(len(sample), len(distances) // 50)  # past the true copies in the sample
    return distances[rank].item() if rank < len(distances) else math.inf
