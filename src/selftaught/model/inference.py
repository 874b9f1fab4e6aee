"""Passing image files through a network, with the feature cache in front of it."""

import shutil
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from selftaught.data.cache import cache_folder
from selftaught.data.files import Files
from selftaught.data.parallel import read_all
from selftaught.data.vectors import VectorCache
from selftaught.errors import require
from selftaught.model.answers import Embeddings

IN_MEMORY = 2**27  # bytes of embeddings


def collect(
    files: Files,
    read: Callable[[Path], tuple[np.ndarray, float]],
    compute: Callable[[Tensor], Tensor],
    batch_size: int,
    width: int,
    blocks: dict[str, int],
) -> Embeddings:
    """Read the files, and collect the `width` numbers that `compute` gives for each.

    `blocks` has the cache's key and the width of each run of those numbers. If it is empty, nothing is cached.
    """
    vectors = table(len(files), width)
    cache = VectorCache(blocks)
    digests = np.array(list(files.hashes(32)) if blocks else [""] * len(files))
    found = cache.fill(vectors, digests.tolist()) if blocks else np.zeros(len(files), bool)
    missing = np.flatnonzero(~found)
    if blocks and len(missing):
        cache.make_room(len(missing))
    skipped = list(files.skipped)
    stream = read_all(read, files.take(missing), skipped, "Reading images", chunk=min(256, batch_size))
    while batch := list(islice(stream, batch_size)):
        rows = missing[[row for row, _ in batch]]
        vectors[rows] = compute(torch.from_numpy(np.stack([image for _, (image, _) in batch]))).numpy()
        found[rows] = True
        cache.add(vectors[rows], digests[rows].tolist())
    for place, row in enumerate(() if found.all() else np.flatnonzero(found)):  # in place, as the table may be huge
        vectors[place] = vectors[row]
    return Embeddings(Files(files.root, files.names[found], skipped), vectors[: found.sum()])


def table(rows: int, width: int) -> np.ndarray:
    """Return an empty array of vectors. A large one lies in a nameless file, so that the system can page it out."""
    if 4 * rows * width < IN_MEMORY:
        return np.empty((rows, width), np.float32)
    cache_folder().mkdir(parents=True, exist_ok=True)
    fits = 4 * rows * width < shutil.disk_usage(cache_folder()).free
    require(fits, f"{rows:,} vectors do not fit in {cache_folder()}. Set SELFTAUGHT_CACHE to a larger disk.")
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.asarray(np.memmap(file, np.float32, "w+", shape=(rows, width)))
