"""Find the images most like a query, or near-duplicates."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.commands import command
from selftaught.commands.options import SearchOptions
from selftaught.convolution.pointwise import products
from selftaught.data.clips import find_frames
from selftaught.data.files import Files, Skipped, report_skipped
from selftaught.data.store import open_store
from selftaught.data.tables import write_csv
from selftaught.data.tiling import in_tiles
from selftaught.errors import require
from selftaught.evaluation.duplicates import Pairs, Pictures, copy_units, join, sets_of
from selftaught.evaluation.knn import nearest
from selftaught.model import Model
from selftaught.model.registry import open_model
from selftaught.runs.outputs import claim, remember, unedited

AT_ONCE = 20_000  # images whose embeddings are held while looking for a query
BLOCK = 2048  # embeddings on each side of the pairs that are compared at once


@dataclass(frozen=True)
class Match:
    """One of a query's nearest images."""

    query: str
    path: str
    similarity: float  # cosine


@dataclass(frozen=True)
class Found:
    """The result of `search`."""

    images: int
    skipped: list[Skipped]
    matches: list[Match] = field(default_factory=list)
    duplicates: list[list[str]] = field(default_factory=list)
    out: str | None = None


@command(SearchOptions)
def search(options: SearchOptions) -> Found:
    """Find the `count` nearest images to each `query`, a file or a folder. Without one, find sets of near-duplicates.

    Near-duplicates are copies: also re-saved, resized, flipped or turned. `threshold` adds images whose embeddings
    have at least that cosine.
    """
    require(not (options.threshold and options.query), "--threshold is for near-duplicates. Leave it or --query out.")
    path = claim(options.out, [".csv"], unedited("search")) if options.out else None
    files = find_frames(options.images)
    queries = find_frames(options.query) if options.query else None
    model = open_model(options.model, files, options.size, options.backbone, options.device)
    files = in_tiles(files, model.tile)
    found = _nearest(model, files, queries, options.count) if queries else _duplicates(model, files, options.threshold)
    report_skipped(found.skipped)
    if not path:
        return found
    if queries:
        write_csv(path, ("query", "path", "similarity"), map(astuple, found.matches))
    else:
        write_csv(path, ("set", "path"), ((n, name) for n, names in enumerate(found.duplicates, 1) for name in names))
    remember(path, "search")
    return replace(found, out=str(path))


def _nearest(model: Model, files: Files, query_files: Files, count: int) -> Found:
    queries = model.embed(query_files)
    vectors = torch.from_numpy(queries.vectors)
    best = torch.empty(len(vectors), 0)  # (queries, up to count): the cosines so far
    names = np.empty((len(vectors), 0), files.names.dtype)  # and their images
    skipped = list(files.skipped)
    read = 0
    for part in np.array_split(files.names, 1 + len(files) // AT_ONCE):
        found = model.vectors(Files(files.root, part))
        skipped += found.skipped
        read += len(found.files)
        if len(found.files):
            cosines, rows = nearest(vectors, torch.from_numpy(found.vectors), count)
            best, kept = torch.cat([best, cosines], 1).topk(min(count, read))
            names = np.take_along_axis(np.hstack([names, found.files.names[rows.numpy()]]), kept.numpy(), 1)
    if not read:
        raise files.none_readable(skipped)
    matches = [
        Match(query, name, round(cosine, 6))
        for query, row, cosines in zip(queries.files, names, best.tolist(), strict=True)
        for name, cosine in zip(Files(files.root, row), cosines, strict=True)
    ]
    return Found(read, queries.skipped + skipped, matches=matches)


def _duplicates(model: Model, files: Files, threshold: float | None) -> Found:
    store = open_store(files, 32, model.preprocessing.pixels)
    units = copy_units(Pictures.of(store))
    if threshold:
        units = join(units, _similar(torch.from_numpy(model.embed(store.files, tile=0).vectors), threshold))
    return Found(len(store), store.files.skipped, duplicates=sets_of(store.files, units))


def _similar(vectors: Tensor, threshold: float) -> Iterator[Pairs]:
    for first in range(0, len(vectors), BLOCK):
        for second in range(first, len(vectors), BLOCK):
            a, b = (F.normalize(vectors[start : start + BLOCK]) for start in (first, second))
            rows, columns = (products(a, b) >= threshold).nonzero().T.numpy()
            yield first + rows, second + columns
