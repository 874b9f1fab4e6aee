"""What a model gives for a set of images."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any, Self

import numpy as np

from selftaught.data.display import Tabular
from selftaught.data.files import Files, Skipped


@dataclass(frozen=True)
class Embeddings(Tabular):
    """Embeddings hold one vector for each image that could be read, in the order of `paths`."""

    files: Files  # those that were read; `files.skipped` has the others
    vectors: np.ndarray  # (N, width), float32

    @property
    def paths(self) -> list[str]:
        return list(self.files)

    @property
    def skipped(self) -> list[Skipped]:
        return self.files.skipped

    def columns(self) -> dict[str, Any]:
        """Return the columns of the CSV that `embed` writes, by name."""
        return {"path": self.paths} | {f"embedding_{number}": each for number, each in enumerate(self.vectors.T)}

    def require_some(self) -> "Embeddings":
        """Return these embeddings, or raise an error if no image could be read."""
        if not len(self.files):
            raise self.files.none_readable(self.skipped)
        return self

    def require_all(self, files: Files) -> "Embeddings":
        """Return these embeddings, or raise an error if any of `files` could not be read."""
        if len(self.files) < len(files):
            raise files.cannot_use(self.skipped[-1])
        return self


@dataclass(frozen=True)
class Answers(Tabular, ABC):
    """Answers hold what a model says of each image that could be read, in the order of `paths`."""

    files: Files
    # (N,) booleans: true for an image unlike those that the model was fitted on. None if `fit` did not make the model.
    unfamiliar: np.ndarray | None = field(default=None, kw_only=True)

    @property
    def paths(self) -> list[str]:
        return list(self.files)

    @property
    @abstractmethod
    def uncertainty(self) -> np.ndarray:
        """This is how much a label for each image might teach the model, from 0 to 1."""

    @abstractmethod
    def _own_columns(self) -> dict[str, Any]:
        """Return the columns between the path and `unfamiliar`."""

    def counts(self) -> Counter[str]:
        """Count the images that have each label."""
        return Counter()

    def take(self, rows: np.ndarray) -> Self:
        """Return the answers for the images at these rows."""
        arrays: dict[str, Any] = {name: each[rows] for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return replace(self, files=self.files.take(rows), **arrays)

    def columns(self) -> dict[str, list]:
        """Return the columns of the CSV that `predict` writes, by name."""
        flags = {} if self.unfamiliar is None else {"unfamiliar": self.unfamiliar.tolist()}
        return {"path": self.paths} | self._own_columns() | flags


@dataclass(frozen=True)
class Predictions(Answers):
    """Predictions hold each class's probability, and the class that the model decides on."""

    classes: tuple[str, ...]
    probabilities: np.ndarray  # (N, classes)
    label: np.ndarray  # (N,) index into classes: the likeliest, unless the model has a threshold

    @property
    def labels(self) -> list[str]:
        """This is the name of each image's class."""
        return [self.classes[number] for number in self.label]

    @property
    def confidences(self) -> np.ndarray:
        """This is the probability of each image's label."""
        return self.probabilities[np.arange(len(self.label)), self.label]

    @property
    def uncertainty(self) -> np.ndarray:
        """This is 1 less the lead of the likeliest class over the next."""
        return 1 - np.ptp(np.sort(self.probabilities)[:, -2:], axis=1)

    def counts(self) -> Counter[str]:
        return Counter(self.labels)

    def _own_columns(self) -> dict[str, Any]:
        decided = {"label": self.labels, "confidence": _rounded(self.confidences)}
        return decided | _probability_columns(self.classes, self.probabilities)


@dataclass(frozen=True)
class LabelProbabilities(Answers):
    """These hold the probability of each of several labels, any number of which an image may have."""

    names: tuple[str, ...]
    probabilities: np.ndarray  # (N, names)

    @property
    def labels(self) -> list[list[str]]:
        """This lists, for each image, the labels that it is likelier to have than not."""
        return [list(compress(self.names, row)) for row in self.probabilities >= 0.5]

    @property
    def uncertainty(self) -> np.ndarray:
        """This is 1 where some label is as likely as not, and 0 where all are certain."""
        return 1 - np.abs(2 * self.probabilities - 1).min(1)

    def counts(self) -> Counter[str]:
        return Counter(chain.from_iterable(self.labels))

    def _own_columns(self) -> dict[str, Any]:
        return _probability_columns(self.names, self.probabilities)


@dataclass(frozen=True)
class Estimates(Answers):
    """Estimates hold a number for each image, and an interval that should hold the truth nine times in ten."""

    names: tuple[str, ...]  # the one column that was learned
    value: np.ndarray  # (N,), like the next two
    low: np.ndarray
    high: np.ndarray

    @property
    def uncertainty(self) -> np.ndarray:
        """This is 1 for every image: a linear estimate is as unsure of one as of another, so variety must decide."""
        return np.ones_like(self.value)

    def _own_columns(self) -> dict[str, Any]:
        # Seven digits, and not so many decimals, since the values may be in any unit.
        return {name: [float(f"{value:.7g}") for value in getattr(self, name)] for name in ("value", "low", "high")}


ANSWERS: dict[str, Callable[..., Answers]] = {  # by task; each takes what that task's readout gives
    "classify": Predictions,
    "multilabel": LabelProbabilities,
    "regress": Estimates,
}


def _probability_columns(names: tuple[str, ...], probabilities: np.ndarray) -> dict[str, list[float]]:
    return {f"p_{name}": _rounded(column) for name, column in zip(names, probabilities.T, strict=True)}


def _rounded(probabilities: np.ndarray) -> list[float]:
    return probabilities.astype(float).round(6).tolist()
