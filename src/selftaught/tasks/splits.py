"""Labelled images in the store, and the guards that keep training and test images apart."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.files import Files, Skipped, sample_rows
from selftaught.data.store import Store, open_store
from selftaught.errors import require
from selftaught.evaluation.duplicates import fingerprints, has_copy
from selftaught.model import Model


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
    return keep_out(has_copy(fingerprints(store.images), fingerprints(store_like(store, test).images)), kind)


def keep_out(copies: np.ndarray, kind: str) -> np.ndarray:
    """Tell the user how many of the "labelled" or "unlabelled" images are these copies of test images."""
    require(not copies.all(), f"Every {kind} image is also a test image. Test on other images.")
    if copies.any():
        say(f"Copies of test images among the {kind} ones, kept out of training: {copies.sum():,}.")
    return copies


def unseen(test: AnyLabels, *models: Model) -> AnyLabels:
    """Return the test labels, less those of files that one of these models has learned the label of."""
    if not (labelled := frozenset().union(*(model.labelled for model in models))):
        return test
    seen = np.array([digest in labelled for digest in test.files.hashes()])
    require(not seen.all(), "The model has learned from the labels of all these test images. Test on other images.")
    if seen.any():
        say(f"Test images whose labels the model has learned from, left out of the score: {seen.sum():,}.")
    return test.take(np.flatnonzero(~seen))


def all_skipped(*parts: Store | Split | None) -> list[Skipped]:
    """List each file that these could not use once, since labelled images are often among the unlabelled ones."""
    stores = [part.store if isinstance(part, Split) else part for part in parts if part]
    return list(dict.fromkeys(item for store in stores for item in store.files.skipped))
