"""The images to choose from. They are embedded a chunk at a time, so that labelling can start on the first few."""

import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from selftaught.active.notes import Notes
from selftaught.data.files import Files, Skipped
from selftaught.data.tiling import in_tiles
from selftaught.features.adaptation import Adaptation, changed_pairs
from selftaught.features.familiar import familiarity_of
from selftaught.features.plan import MOST_VIEWS, Demand, Rung, make_plan
from selftaught.features.summaries import WORD_IMAGES
from selftaught.model import Model
from selftaught.model.inference import table
from selftaught.runs.folder import Run
from selftaught.runs.request import Request
from selftaught.training.foundation import Foundation, in_pool_order, summariser
from selftaught.training.setup import unlabelled_files

PATIENCE = 180  # seconds for embedding the images that the finishing run can use
ADAPTED_AT = (192, 768, 3072)  # images; the encoder is adapted afresh at each count, and then stays as it is
CHUNK_SECONDS = 2


@dataclass(frozen=True)
class Pool:
    """The images that are embedded so far, in random order, with their centred unit `features` (N, width)."""

    files: Files
    features: Tensor
    strangeness: Tensor  # (N,) the distance by which `predict` calls an image unfamiliar
    model: Model

    @cached_property
    def rows(self) -> dict[str, int]:
        """This maps each image's name to its row."""
        return {name: row for row, name in enumerate(self.files)}


def images_to_label(images: str | Path, tile: int | None, seed: int) -> Files:
    """Return all the images below a folder in random order, but for those whose name a sheet cannot hold."""
    files = in_tiles(unlabelled_files(images), tile)
    odd = [name for name in files if re.search("[\ud800-\udfff]", name)]  # bytes that Python could not decode
    skipped = files.skipped + [Skipped(name, "its name is not UTF-8; rename it") for name in odd]
    kept = files.names[~np.isin(files.names, Files.of(files.root, odd).names)]
    if not len(kept):
        raise files.none_readable(skipped)
    return in_pool_order(Files(files.root, kept, skipped), seed, len(kept))


def embedding_order(files: Files, answered: Collection[str]) -> Files:
    """Move the images that have an answer forward, so that the model knows them soon after a restart."""
    later = [row >= ADAPTED_AT[0] and name not in answered for row, name in enumerate(files)]
    return files.take(np.argsort(later, kind="stable"))


def open_encoder(images: str | Path, request: Request, notes: Notes) -> tuple[Model, Files]:
    """Return the encoder that `fit` would adapt, so that the two share their features, and the first of its images.

    The size is the largest at which the images are embedded in a few minutes. It is kept for the next start.
    """
    options = request.options
    with TemporaryDirectory() as empty:
        run = Run(Path(empty), options)  # it only holds choices, and is never written
    foundation = Foundation.open(run, images, request)
    backbone = foundation.model.architecture.name
    size = options.size or notes.get(f"size of {backbone}")
    if not size:
        rungs = foundation.rungs(None, larger=False)
        quick = [rung for rung in rungs if rung.seconds * len(foundation.files) <= PATIENCE]
        size = notes.keep(f"size of {backbone}", (quick or rungs[:1])[-1].size)
    store, _ = foundation.pool(2 * WORD_IMAGES, None)
    plan = make_plan([Rung(backbone, size, seconds=1, extra=0, least=0)], Demand(0), 0, 0, None)  # only names the two
    model = summariser(run, foundation.encoder(plan), store.files)
    return model, foundation.files.take(np.arange(len(foundation.files))[:MOST_VIEWS])


def growing(model: Model, files: Files, viewed: Files, changes: tuple[str, ...]) -> Iterator[Pool]:
    """Embed the files in order, and yield the pool each time that it grows.

    From the second adaptation on, the encoder ignores these kinds of change, which it learns from the `viewed` images.
    """
    assert model.adapter
    plain = model.adapter.parts[0]  # a summary begins with the backbone's own output
    key = model.cache_key()
    strangeness = torch.empty(len(files))
    names = np.empty_like(files.names)
    skipped: list[Skipped] = list(files.skipped)
    summaries: list[Tensor] = []  # only until the last adaptation, as they are several times as wide as the features
    stages = list(ADAPTED_AT)
    pairs: dict = {}
    count = 0
    adapted = None
    for chunk, is_last in _chunks(files):
        found = model.summaries(chunk, key=key)
        start, count = count, count + len(found.files)
        names[start:count] = found.files.names
        skipped += found.skipped
        fresh = torch.from_numpy(found.vectors)
        if stages:
            summaries.append(fresh)
        if stages and (count >= stages[0] or is_last):
            if not pairs and (adapted or is_last):
                some = model.summaries(viewed, key=key)
                pairs = changed_pairs(model, some.files, torch.from_numpy(some.vectors), changes)
            stages.pop(0)
            start, fresh = 0, torch.cat(summaries)
            adapted = Adaptation(model, fresh, pairs).model(changes if pairs else ())
            familiarity = familiarity_of(fresh[:, :plain], 0)
            features = torch.from_numpy(table(len(files), adapted.width))
        if adapted:
            features[start:count] = adapted.features([fresh], adapted.adapter)
            strangeness[start:count] = familiarity.distances(fresh[:, :plain], skip=1)
            yield Pool(Files(files.root, names[:count], list(skipped)), features[:count], strangeness[:count], adapted)


def _chunks(files: Files) -> Iterator[tuple[Files, bool]]:
    """Yield runs of files that each take a few seconds to work on, and whether each is the last."""
    start, length = 0, 32
    while start < len(files):
        began = time.perf_counter()
        yield Files(files.root, files.names[start : start + length]), start + length >= len(files)
        start += length
        is_quick = time.perf_counter() - began < CHUNK_SECONDS / 2
        length = min(2 * length, 2048) if is_quick else max(length // 2, 32)
