"""This module finds copies of an image, also re-saved or resized ones, by comparing coarse thumbnails."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import Files, sample_rows
from selftaught.views import unit_range

Pairs = tuple[np.ndarray, np.ndarray]
TOLERANCE = 0.2  # thumbnails of copies differ by less than this share of their contrast
BLOCK = 2048


def fingerprint(x: Tensor) -> Tensor:
    """Shrink images (N, C, S, S) from 0 to 1 to thumbnails (N, C, cells) on the CPU, of some 300 numbers each."""
    return F.adaptive_avg_pool2d(x.cpu(), min(x.shape[2], max(6, math.isqrt(300 // x.shape[1])))).flatten(2)


def fingerprints(stored: np.ndarray) -> Tensor:
    """Return the fingerprints of a store's images, which it reads a block at a time."""
    blocks = np.array_split(stored, min(len(stored), math.ceil(stored.size / 2**22)))
    return torch.cat([fingerprint(unit_range(torch.tensor(block))) for block in blocks])


def copies(first: Tensor, second: Tensor) -> Iterator[Pairs]:
    """Yield the rows of the fingerprints `first` and `second` that show the same picture, a block at a time."""
    limit = _limit(first if len(first) >= len(second) else second)
    # Copies are about equally bright, so each block need only meet those of its own brightness.
    light_a, order_a = first.mean((1, 2)).sort()
    light_b, order_b = second.mean((1, 2)).sort()
    for rows, light in zip(order_a.split(BLOCK), light_a.split(BLOCK), strict=True):
        a, reach_a = _with_reach(first[rows], limit)
        low, high = torch.searchsorted(light_b, torch.stack([light[0] - reach_a.max(), light[-1] + reach_a.max()]))
        for columns in order_b[low:high].split(BLOCK):
            b, reach_b = _with_reach(second[columns], limit)
            i, j = (torch.cdist(a, b) <= torch.minimum(reach_a[:, None], reach_b)).nonzero().T
            yield rows[i].numpy(), columns[j].numpy()


def has_copy(prints: Tensor, among: Tensor) -> np.ndarray:
    """Tell for each of the fingerprints `prints` whether it has a copy in `among`."""
    found = np.zeros(len(prints), bool)
    for rows, _ in copies(prints, among):
        found[rows] = True
    return found


def join(units: np.ndarray, pairs: Iterable[Pairs]) -> np.ndarray:
    """Merge the units of all paired rows, and return each row's new unit. Rows of one unit belong together."""
    from scipy.sparse import coo_array, csgraph

    for first, second in pairs:
        apart = units[first] != units[second]
        if apart.any():
            links = np.ones(apart.sum()), (units[first][apart], units[second][apart])
            units = csgraph.connected_components(coo_array(links, (len(units),) * 2), directed=False)[1][units]
    return units


def sets_of(files: Files, units: np.ndarray) -> list[list[str]]:
    """Return the file names in each unit that has more than one."""
    sets: dict[int, list[str]] = {}
    for row in np.flatnonzero(np.bincount(units)[units] > 1).tolist():
        sets.setdefault(units[row], []).append(files.name(row))
    return list(sets.values())


def _with_reach(prints: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Return vectors whose distance is the root mean square difference, and how far from each a copy can lie."""
    contrast = (prints - prints.mean(2, keepdim=True)).square().mean((1, 2)).sqrt()
    vectors = prints.flatten(1).double()  # in fp32, rounding would hide whether two are identical
    return vectors / math.sqrt(vectors.shape[1]), (TOLERANCE * contrast).clamp(max=limit) + 1e-6


def _limit(prints: Tensor) -> float:
    """Where all images look alike, as aligned parts on a belt do, a copy must be far closer than they are."""
    sample, _ = _with_reach(prints[sample_rows(len(prints), 512)], 0)
    distances = torch.pdist(sample).sort().values
    distances = distances[distances > 1e-6]
    rank = max(len(sample), len(distances) // 50)  # past the true copies in the sample
    return distances[rank].item() / 4 if rank < len(distances) else math.inf
