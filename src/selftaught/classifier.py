"""`fit` as a scikit-learn classifier."""

import tempfile
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from selftaught.commands.fit import fit
from selftaught.data.clips import find_frames
from selftaught.data.formats.memory import is_pixels
from selftaught.data.inputs import Item, items_of
from selftaught.data.labels.frames import plain
from selftaught.errors import require
from selftaught.model import load

NO_LABEL = (None, -1, "-1")  # an array of texts spells -1 out


class Classifier(ClassifierMixin, BaseEstimator):
    """This classifies images: paths, PIL images, arrays or tensors. Its first axis always counts the images.

    It learns from the images whose label is -1 or None too, and from `unlabelled`, a folder or more images. The other
    parameters are those of `selftaught.fit`. Once fitted, it has that function's `result_`, and the `model_`.
    """

    def __init__(
        self,
        unlabelled: Any = None,
        *,
        minutes: float | None = None,
        size: int | None = None,
        domain: str | None = None,
        bands: Any = None,
        seed: int | None = None,
        precision: str | None = None,
        device: str | None = None,
    ) -> None:
        self.unlabelled = unlabelled
        self.minutes = minutes
        self.size = size
        self.domain = domain
        self.bands = bands
        self.seed = seed
        self.precision = precision
        self.device = device

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn from the images `X` and their labels `y`. Images of one of `groups` stay together in its own folds."""
        images = _each(X)
        labels = [None if label in NO_LABEL else label for label in map(plain, y)]
        require(len(labels) == len(images), f"X has {len(images):,} images, but y has {len(labels):,} labels.")
        known = [label for label in labels if label is not None]
        require(len({isinstance(label, str) for label in known}) < 2, "y mixes texts and numbers. Use one kind.")
        options = self.get_params(deep=False)
        pool = _pool(options.pop("unlabelled"))
        train = {"label": [label if label is None else _name(label) for label in labels] + [None] * len(pool)}
        if groups is not None:
            train["group"] = [*groups, *[None] * len(pool)]
        with tempfile.TemporaryDirectory() as folder:
            result = fit(images + pool, train, folder, unlabelled="", **options)  # type: ignore[arg-type]
            self.model_ = load(folder, device=self.device)
        self.result_ = replace(result, out="")
        self.classes_ = np.unique(known)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities (images, classes), in the order of `classes_`."""
        check_is_fitted(self)
        found = self.model_.predict(_each(X), tile=0)
        order = [self.model_.classes.index(_name(label)) for label in self.classes_.tolist()]
        probabilities = found.probabilities[:, order].astype(float)
        return probabilities / probabilities.sum(1, keepdims=True)  # scikit-learn checks the sum in float64

    def predict(self, X: Any) -> np.ndarray:
        """Return each image's likeliest class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _each(images: Any) -> list[Item]:
    require(not isinstance(images, str | Path), "X needs an item for each image. List the folder's files.")
    if isinstance(images, np.ndarray) and images.dtype.kind in "OU" and images.shape[1:] == (1,):  # a column of paths
        images = images[:, 0]
    return items_of(list(images) if is_pixels(images) and getattr(images, "ndim", 0) == 3 else images)


def _pool(unlabelled: Any) -> list[Item]:
    if not isinstance(unlabelled, str | Path):
        return [] if unlabelled is None else _each(unlabelled)
    files = find_frames(unlabelled)
    return [str(files.root / name) for name in files]


def _name(label: Any) -> str:
    """Return the name that the class has once it is read from a sheet."""
    return unicodedata.normalize("NFC", str(label).strip())
