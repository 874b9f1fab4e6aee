"""Passing image files through a network, with the feature cache in front of it, and the answers that come back."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath

import numpy as np
import torch
from torch import Tensor

from selftaught.data.cache import cache_folder
from selftaught.data.clips import find_frames
from selftaught.data.files import Files, Skipped
from selftaught.data.parallel import read_all
from selftaught.data.vectors import VectorCache
from selftaught.errors import UserError, require

IN_MEMORY = 2**27  # bytes of embeddings
ImagePaths = str | Path | Iterable[str | Path] | Files


@dataclass(frozen=True)
class Embeddings:
    """Embeddings hold one vector for each image that could be read, in the order of `paths`."""

    files: Files  # those that were read; `files.skipped` has the others
    vectors: np.ndarray  # (N, width), float32

    @property
    def paths(self) -> list[str]:
        return list(self.files)

    @property
    def skipped(self) -> list[Skipped]:
        return self.files.skipped

    def require_some(self) -> "Embeddings":
        """Return these embeddings, or raise an error if no image could be read."""
        if not len(self.files):
            raise self.files.none_readable(self.skipped)
        return self

    def require_all(self, files: Files) -> "Embeddings":
        """Return these embeddings, or raise an error if any of `files` could not be read."""
        if len(self.files) < len(files):
            item = self.skipped[-1]
            raise UserError(f"Cannot use {files.root / item.path}: {item.reason}. Mend it, or leave it out.")
        return self


@dataclass(frozen=True)
class Predictions:
    """Predictions hold each class's probability for each image that could be read, in the order of `paths`."""

    files: Files
    classes: tuple[str, ...]
    probabilities: np.ndarray  # (N, classes)

    @property
    def paths(self) -> list[str]:
        return list(self.files)

    @property
    def labels(self) -> list[str]:
        """This is the likeliest class of each image."""
        return [self.classes[number] for number in self.probabilities.argmax(1)]

    @property
    def confidences(self) -> np.ndarray:
        """This is the probability of each image's likeliest class."""
        return self.probabilities.max(1)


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


def as_files(images: ImagePaths) -> Files:
    """Return the image files that a folder, a file or a list of paths stands for."""
    if isinstance(images, Files):
        return images
    if isinstance(images, str | Path):
        return find_frames(images)
    paths = list(images) if isinstance(images, Iterable) else [images]
    require(paths, "The list of images is empty.")
    require(
        all(isinstance(path, str | PurePath) for path in paths),
        "Give the path of a folder or a file, or a list of paths. For a tensor of pixels from 0 to 1, of the shape "
        "(batch, channels, size, size), model(x) gives features and model.logits(x).softmax(1) probabilities.",
    )
    return Files.of(Path(), map(str, paths))
