"""Find the images most like a query, or near-duplicates."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.convolution.pointwise import products
from selftaught.data.files import Files, Skipped, find_images, report_skipped
from selftaught.data.store import open_store
from selftaught.data.tables import write_csv
from selftaught.data.tiling import in_tiles
from selftaught.errors import require
from selftaught.evaluation.duplicates import BLOCK, Pairs, copies, fingerprints, join, sets_of
from selftaught.evaluation.knn import nearest
from selftaught.model import Model
from selftaught.model.registry import ModelName, open_model
from selftaught.workflows.outputs import claim, remember, unedited

AT_ONCE = 20_000  # images whose embeddings are held while looking for a query


@dataclass(frozen=True)
class Match:
    query: str
    path: str
    similarity: float  # cosine


@dataclass(frozen=True)
class Found:
    images: int
    skipped: list[Skipped]
    matches: list[Match] = field(default_factory=list)
    duplicates: list[list[str]] = field(default_factory=list)
    out: str | None = None


def search(
    model: ModelName,
    images: str | Path,
    *,
    query: str | Path | None = None,
    count: int = 10,
    threshold: float | None = None,
    out: str | Path | None = None,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Found:
    """With `query`, a file or folder: the `count` nearest images to each. Without: groups of near-duplicates.

    Near-duplicates are copies, re-saved or resized; `threshold` adds images whose embeddings have at least that cosine.
    """
    require(count > 0, f"--count must be at least 1, but is {count}.")
    require(threshold is None or 0 < threshold <= 1, f"--threshold must be above 0 and at most 1, but is {threshold}.")
    require(threshold is None or query is None, "--threshold is for near-duplicates. Leave it or --query out.")
    header = ("query", "path", "similarity") if query else ("set", "path")
    path = claim(out, [".csv"], unedited) if out else None
    files, queries = find_images(images), find_images(query) if query else None
    net = open_model(model, files, size, backbone, device)
    files, queries = in_tiles(files, net.tile), queries and in_tiles(queries, net.tile)
    found = _nearest(net, files, queries, count) if queries else _duplicates(net, files, threshold)
    report_skipped(found.skipped)
    if path and query:
        write_csv(path, header, ((match.query, match.path, match.similarity) for match in found.matches))
    elif path:
        write_csv(path, header, ((number, name) for number, names in enumerate(found.duplicates, 1) for name in names))
    if path:
        remember(path)
    return replace(found, out=str(path) if path else None)


def _nearest(model: Model, files: Files, queries: Files, count: int) -> Found:
    asked = model.embed(queries)
    vectors, skipped, read = torch.from_numpy(asked.vectors), list(files.skipped), 0
    best, names = torch.empty(len(vectors), 0), np.empty((len(vectors), 0), files.names.dtype)
    for part in np.array_split(files.names, 1 + len(files) // AT_ONCE):
        found = model.apply_to(Files(files.root, part), model.forward, model.width)
        skipped, read = skipped + found.skipped, read + len(found.files)
        if len(found.files):
            cosines, rows = nearest(vectors, torch.from_numpy(found.vectors), count)
            best, kept = torch.cat([best, cosines], 1).topk(min(count, read))
            names = np.take_along_axis(np.hstack([names, found.files.names[rows.numpy()]]), kept.numpy(), 1)
    if not read:
        raise files.none_readable(skipped)
    matches = [
        Match(query, name, round(cosine, 6))
        for query, row, cosines in zip(asked.files, names, best.tolist(), strict=True)
        for name, cosine in zip(Files(files.root, row), cosines, strict=True)
    ]
    return Found(read, asked.skipped + skipped, matches=matches)


def _duplicates(model: Model, files: Files, threshold: float | None) -> Found:
    store = open_store(files, 32, model.preprocessing.pixels)
    prints = fingerprints(store.images)
    units = join(np.arange(len(store)), copies(prints, prints))
    if threshold:
        units = join(units, _similar(torch.from_numpy(model.embed(store.files).vectors), threshold))
    return Found(len(store), store.files.skipped, duplicates=sets_of(store.files, units))


def _similar(vectors: Tensor, threshold: float) -> Iterator[Pairs]:
    for first in range(0, len(vectors), BLOCK):
        for second in range(first, len(vectors), BLOCK):
            a, b = (F.normalize(vectors[start : start + BLOCK]) for start in (first, second))
            rows, columns = (products(a, b) >= threshold).nonzero().T.numpy()
            yield first + rows, second + columns
