"""A sketch is a short code by which a saved model knows a picture again: re-saved, resized, flipped or turned.

It holds the signs of the lowest terms of the picture's cosine transform, as text.
"""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from selftaught.data.files import Files, sample_rows
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.data.store import Store
from selftaught.evaluation.lookalikes import SYMMETRIES, frequencies, turned
from selftaught.views import resize, unit_range

PREFIX = "~"  # sets a sketch apart from the digest of a file
SIDE = 16
READ_AT = 128  # a JPEG that is decoded at a smaller scale shifts by up to one of its pixels
TERMS = 12  # along each side
FAINT = 1 / 255  # rounding alone can change the sign of a smaller term
LEAST = 64  # terms that must be stronger than that, or the picture is too plain to be known again
TOLERANCE = 0.08  # the share of the signs that may differ in a copy
BLOCK = 512


def sketches(store: Store, rows: np.ndarray) -> set[str]:
    """Return the sketches of the store's images at these rows."""
    found = set()
    for block in np.array_split(rows, 1 + len(rows) // math.ceil(2**20 / store.images[0].size)):
        terms = _terms(resize(unit_range(torch.from_numpy(store.images[block])), SIDE))  # (B, TERMS**2)
        found |= {PREFIX + bits.tobytes().hex() for bits in np.packbits((terms > 0).numpy(), axis=1)}
    return found


def recognised(files: Files, pixels: Pixels, known: Iterable[str]) -> np.ndarray:
    """Tell which of the files show a picture whose sketch is among the texts `known`."""
    found = np.zeros(len(files), bool)
    if not (codes := sorted(bytes.fromhex(text[1:]) for text in known if text.startswith(PREFIX))):
        return found
    bits = np.unpackbits(np.frombuffer(b"".join(codes), np.uint8)).reshape(len(codes), -1)
    learned = 2 * torch.from_numpy(bits).float() - 1  # (M, TERMS**2), each 1 or -1
    tolerance = min(TOLERANCE, _limit(learned))
    images = torch.zeros(len(files), 1, SIDE, SIDE)  # a file that cannot be read stays too plain
    for row, (image, _) in read_all(partial(pixels.read, side=READ_AT, quick=True), files, [], "Comparing"):
        images[row] = resize(unit_range(torch.tensor(image)).mean(0)[None, None], SIDE)[0]

    for rows in torch.arange(len(files)).split(BLOCK):
        terms = torch.cat([_terms(turned(images[rows], n)) for n in range(SYMMETRIES)])  # (8 * B, TERMS**2)
        signs = terms.sign() * (terms.abs() > FAINT)
        counted = signs.abs().sum(1)  # (8 * B,)
        agreement = torch.stack([(signs @ block.T).amax(1) for block in learned.split(4 * BLOCK)]).amax(0)
        same = (counted >= LEAST) & ((counted - agreement) / 2 <= tolerance * counted)
        found[rows] = same.view(SYMMETRIES, -1).any(0).numpy()
    return found


def _terms(x: Tensor) -> Tensor:
    return frequencies(x.mean(1), TERMS).flatten(1)


def _limit(signs: Tensor) -> float:
    """Where the pictures look alike, a copy must be far closer than most are to their nearest."""
    sample = signs[sample_rows(len(signs), 256)]
    differing = (1 - sample @ signs.T / signs.shape[1]) / 2  # (sample, M)
    nearest = differing.topk(min(2, len(signs)), largest=False).values[:, -1]  # the very nearest is itself
    return nearest.median().item() / 4
