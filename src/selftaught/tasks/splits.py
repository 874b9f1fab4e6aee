"""Labelled images in the store, and the guards that keep training and test images apart."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.files import Files, Skipped, sample_rows
from selftaught.data.parts import file_of
from selftaught.data.store import Store, open_store
from selftaught.errors import require
from selftaught.evaluation.duplicates import Pictures, has_copy
from selftaught.evaluation.sketches import recognised, sketches
from selftaught.model import Model

NAMED = 5  # files in a message
COPY_OF_TEST = "a copy of a test image"


class LabelledFiles(Protocol):
    """Files with targets of any kind."""

    @property
    def files(self) -> Files: ...

    @property
    def classes(self) -> tuple[str, ...]: ...

    def take(self, rows: np.ndarray) -> Self: ...


AnyLabels = TypeVar("AnyLabels", bound=LabelledFiles)


@dataclass(frozen=True)
class Split(ABC, Generic[AnyLabels]):
    """Labels whose images are decoded, ready to train on or to score."""

    labels: AnyLabels
    store: Store
    rows: np.ndarray  # each label's row in the store
    left_out: list[Skipped] = field(default_factory=list, kw_only=True)  # readable, but copies that would mislead

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def skipped(self) -> list[Skipped]:
        return self.store.files.skipped

    def take(self, chosen: np.ndarray) -> Self:
        """Return the labels at these places."""
        return replace(self, labels=self.labels.take(chosen), rows=self.rows[chosen])

    def sample(self, count: int) -> Self:
        """Return a fixed random choice of up to so many labels."""
        return self.take(np.sort(sample_rows(len(self), count)))

    def marks(self) -> frozenset[str]:
        """Return what a model that learns these labels keeps in `labelled`, so that `unseen` knows the images again."""
        digests = _whole_files(self.labels.files).hashes()
        return frozenset(filter(None, digests)) | sketches(self.store, self.rows)

    def note_in(self, model: Model) -> None:
        """Record in the model that it learns from these labels."""
        model.note_labelled(self.labels.files)
        model.labelled |= self.marks()

    @abstractmethod
    def source(self, device: torch.device) -> Images:
        """Return the images with their targets, as training reads them."""

    @abstractmethod
    def digest(self) -> str:
        """Return a digest that changes with any image or label."""

    @abstractmethod
    def summary(self) -> str:
        """Describe the labels in a line, so that the user can see that they were read as meant."""


def store_like(store: Store, files: Files) -> Store:
    """Decode `files` at the size and the range of values of another store."""
    return open_store(files, store.images.shape[-1], store.pixels)


def copies_of_test(store: Store, test: Files | None, kind: str) -> np.ndarray:
    """Tell which rows of the store show a test image, whatever their files are called."""
    if test is None:
        return np.zeros(len(store), bool)
    return keep_out(Pictures.of(store), Pictures.of(store_like(store, test)), kind)


def keep_out(pictures: Pictures, test: Pictures, kind: str) -> np.ndarray:
    """Tell which of the "labelled" or "unlabelled" pictures are copies of test images, and name them to the user."""
    copies = has_copy(pictures, test)
    require(not copies.all(), f"Every {kind} image is also a test image. Test on other images.")
    if copies.any():
        say(f"Copies of test images among the {kind} ones, kept out of training: {named(pictures.files.take(copies))}.")
    return copies


def unseen(test: AnyLabels, *models: Model) -> AnyLabels:
    """Return the test labels, less those of pictures that one of these models has learned the label of.

    Where it has learned from one tile, page or frame, that goes for the whole file.
    """
    if not (labelled := frozenset().union(*(model.labelled for model in models))):
        return test
    files = test.files
    seen = np.array([digest in labelled for digest in files.hashes()])
    if (whole := _whole_files(files)) is not files:
        seen |= [digest in labelled for digest in whole.hashes()]
    for model in models:
        seen[~seen] = recognised(files.take(~seen), model.preprocessing.pixels, model.labelled)
    require(
        not seen.all(),
        "The model has learned from the labels of all these test images, or of other parts of their files. "
        "Test on other images.",
    )
    if seen.any():
        say(f"Test images whose labels the model has learned from, left out of the score: {named(files.take(seen))}.")
    return test.take(np.flatnonzero(~seen))


def _whole_files(files: Files) -> Files:
    """Return the file on disk of each image, or `files` itself if none is a tile, a page or a frame."""
    whole = Files.of(files.root, map(file_of, files))
    return files if np.array_equal(whole.names, files.names) else whole


def named(files: Files) -> str:
    """Return how many files there are, with the names of the first few."""
    first = ", ".join(islice(files, NAMED))
    return f"{len(files):,} ({first}{', ...' * (len(files) > NAMED)})"


def left_out(files: Files, reason: str) -> list[Skipped]:
    """List readable files that take no part in training or in the score, each with this reason."""
    return [Skipped(name, reason) for name in files]


def left_unscored(test: LabelledFiles, kept: LabelledFiles) -> list[Skipped]:
    """List the test images that `unseen` has not kept."""
    return left_out(test.files.take(~np.isin(test.files.names, kept.files.names)), "the model has learned its label")


def all_skipped(*parts: Store | Split | None) -> list[Skipped]:
    """List each file that these could not use once, since labelled images are often among the unlabelled ones."""
    stores = [part.store if isinstance(part, Split) else part for part in parts if part]
    return list(dict.fromkeys(item for store in stores for item in store.files.skipped))
