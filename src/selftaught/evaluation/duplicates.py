"""This module finds copies of an image: also re-saved, resized, flipped or turned ones.

Thumbnails rule out nearly all pairs. The files of the few that remain are read again, and compared in detail.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from selftaught.data.files import Files
from selftaught.data.formats.decode import upright_shape
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.data.store import Store
from selftaught.evaluation.details import same_details
from selftaught.evaluation.lookalikes import IDENTICAL, SYMMETRIES, closest_turn, fingerprint, nearby, reaches, turned
from selftaught.views import unit_range

Pairs = tuple[np.ndarray, np.ndarray]
SIDES = (16, 32, 64, 128)  # a pair is compared at the largest that both files fill
AT_ONCE = 4096  # pairs of thumbnails
VALUES = 2**20  # of the images on each side of the pairs that are compared at once
TRIES = 8  # look-alikes that may prove different, nearest first, before an image is taken to have no further copy


@dataclass(frozen=True)
class Pictures:
    """These are images to seek copies among: their thumbnails, and the way to read them in detail."""

    prints: Tensor  # (N, C, s, s)
    files: Files
    pixels: Pixels

    @classmethod
    def of(cls, store: Store, rows: np.ndarray | None = None) -> "Pictures":
        """Take a store's images, or those at `rows`, a block at a time."""
        rows = np.arange(len(store)) if rows is None else rows
        blocks = np.array_split(rows, 1 + len(rows) // math.ceil(VALUES / store.images[0].size))
        prints = [fingerprint(unit_range(torch.from_numpy(store.images[block]))) for block in blocks]
        return cls(torch.cat(prints), store.files.take(rows), store.pixels)

    def __len__(self) -> int:
        return len(self.prints)

    def take(self, rows: np.ndarray) -> "Pictures":
        """Return the pictures at these rows, or where this mask is true."""
        return replace(self, prints=self.prints[rows], files=self.files.take(rows))

    def sides(self, rows: np.ndarray) -> np.ndarray:
        """Return the largest of `SIDES` that each of these files fills."""
        unique, places = np.unique(rows, return_inverse=True)
        shorter = np.zeros(len(unique))
        for row, shape in read_all(upright_shape, self.files.take(unique), [], "Comparing"):
            shorter[row] = min(shape)
        return np.array(SIDES)[np.searchsorted(SIDES[1:], shorter[places], side="right")]

    def read(self, rows: np.ndarray, side: int) -> Tensor:
        """Return these images as (rows, C, side, side), from 0 to 1. One that can no longer be read is NaN."""
        unique, places = np.unique(rows, return_inverse=True)
        images = torch.full((len(unique), self.pixels.channels, side, side), torch.nan)
        read = partial(self.pixels.read, side=side, quick=True)
        for row, (image, _) in read_all(read, self.files.take(unique), [], "Comparing"):
            images[row] = unit_range(torch.tensor(image))
        return images[places]


def has_copy(pictures: Pictures, among: Pictures) -> np.ndarray:
    """Tell for each of the pictures whether it has a copy in `among`."""
    found = np.zeros(len(pictures), bool)
    for rows, _ in _copies(pictures, among, SYMMETRIES, lambda rows, _: ~found[rows]):
        found[rows] = True
    return found


def may_be_copies(images: np.ndarray, of: Tensor) -> np.ndarray:
    """Tell which of these decoded images have one of the thumbnails `of`. Without files, look-alikes count too."""
    prints = fingerprint(unit_range(torch.tensor(images)))
    reach, _ = reaches(prints, of)
    found = np.zeros(len(images), bool)
    for rows, columns in nearby(prints, of, reach):
        distance, _ = closest_turn(prints[rows], of[columns], SYMMETRIES)
        found[rows[distance <= reach[rows]].numpy()] = True
    return found


def copy_units(pictures: Pictures, units: np.ndarray | None = None, turns: bool = True) -> np.ndarray:
    """Number the pictures, with one number for each set of copies. Those that share one of the `units` keep together.

    Without `turns`, a flipped or turned picture is another picture.
    """
    merged = np.arange(len(pictures)) if units is None else units.copy()
    for pairs in _copies(pictures, pictures, SYMMETRIES if turns else 1, lambda i, j: merged[i] != merged[j]):
        merged[:] = join(merged, [pairs])
    return merged


def thumbnail_units(pictures: Pictures, units: np.ndarray) -> np.ndarray:
    """Merge `units` by unturned thumbnails alone, as releases up to 0.3.0 did. Their studies keep their split by it."""
    prints = pictures.prints
    reach, _ = reaches(prints, prints, closer=4)
    for rows, columns in _in_batches(nearby(prints, prints, reach), np.not_equal):
        distance, _ = closest_turn(prints[rows], prints[columns], 1)
        alike = (distance <= torch.minimum(reach[rows], reach[columns])).numpy()
        units = join(units, [(rows[alike], columns[alike])])
    return units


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


def _copies(first: Pictures, second: Pictures, symmetries: int, undecided: Callable) -> Iterator[Pairs]:
    """Yield rows of the two that show the same picture. `undecided` tells which pairs the caller still asks about."""
    if not len(first) or not len(second):
        return
    reach_a, reach_b = reaches(first.prints, second.prints)
    failures = np.zeros(len(first), int)
    for rows, columns in _in_batches(nearby(first.prints, second.prints, reach_a), undecided):
        distance, symmetry = closest_turn(first.prints[rows], second.prints[columns], symmetries)
        identical = (distance <= IDENTICAL).numpy()
        yield rows[identical], columns[identical]

        alike = (distance <= torch.minimum(reach_a[rows], reach_b[columns])).numpy()
        waiting = np.flatnonzero(alike)[distance[alike].argsort(stable=True).numpy()]
        while len(waiting := waiting[undecided(rows[waiting], columns[waiting]) & (failures[rows[waiting]] < TRIES)]):
            nearest = np.unique(rows[waiting], return_index=True)[1]  # one pair for each row, which may settle the rest
            now, waiting = waiting[nearest], np.delete(waiting, nearest)
            same = _same(first, rows[now], second, columns[now], symmetry[now])
            failures[rows[now[~same]]] += 1
            yield rows[now[same]], columns[now[same]]


def _in_batches(blocks: Iterable[Tensor], undecided: Callable) -> Iterator[np.ndarray]:
    """Yield the pairs (2, P) that are still undecided when their turn comes, in batches that are worth the overhead."""
    held = np.empty((2, 0), int)
    for block in map(Tensor.numpy, blocks):
        held = np.hstack([held, block[:, undecided(*block)]])
        while held.shape[1] >= AT_ONCE:
            held = held[:, np.random.default_rng(0).permutation(held.shape[1])]  # so that one batch joins a large set
            batch, held = held[:, :AT_ONCE], held[:, AT_ONCE:]
            yield batch
            held = held[:, undecided(*held)]
    if held.size:
        yield held


def _same(first: Pictures, rows: np.ndarray, second: Pictures, columns: np.ndarray, symmetry: Tensor) -> np.ndarray:
    """Read each pair's files, and tell whether they agree in detail once the second is turned by its `symmetry`."""
    sides = np.minimum(first.sides(rows), second.sides(columns))
    same = np.zeros(len(rows), bool)
    for side in np.unique(sides).tolist():
        places = np.flatnonzero(sides == side)
        at_once = math.ceil(VALUES / (first.pixels.channels * side**2))
        for part in np.array_split(places, math.ceil(len(places) / at_once)):
            a = first.read(rows[part], side)  # (P, C, side, side)
            b = torch.stack(list(map(turned, second.read(columns[part], side), symmetry[part].tolist())))
            unread = (a + b)[:, 0, 0, 0].isnan()  # then the thumbnails decide
            same[part] = (same_details(a, b) | unread).numpy()
    return same
