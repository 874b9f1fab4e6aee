"""Scoring a classifier on labelled images that it did not learn from."""

from dataclasses import dataclass

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.files import Skipped, sample_rows
from selftaught.data.labels.classes import Labels
from selftaught.data.store import Store
from selftaught.errors import require
from selftaught.evaluation import FewLabels, Scores, few_label_curve, score
from selftaught.evaluation.splits import draw_per_class
from selftaught.model import Model
from selftaught.workflows.labelled import Labelled
from selftaught.workflows.start import store_like


@dataclass(frozen=True)
class Marked:
    data: Labelled
    probabilities: np.ndarray  # (N, classes)

    @property
    def hits(self) -> np.ndarray:
        return (self.probabilities.argmax(1) == self.data.labels.targets).astype(float)

    @property
    def scores(self) -> Scores:
        return score(self.probabilities.argmax(1), self.data.labels.targets, self.data.labels.classes)


def unseen(test: Labels, *models: Model) -> Labels:
    """The test labels, less those of files that one of these models has learned the label of."""
    if not (labelled := frozenset().union(*(model.labelled for model in models))):
        return test
    seen = np.array([digest in labelled for digest in test.files.hashes()])
    require(not seen.all(), "The model has learned from the labels of all these test images. Test on other images.")
    if seen.any():
        say(f"Test images whose labels the model has learned from, left out of the score: {seen.sum():,}.")
    return test.take(~seen)


def mark(model: Model, data: Labelled) -> Marked:
    """From the files themselves, so that `predict` gives the very same answers."""
    found = model.predict(data.labels.files)
    require(len(found.files) == len(data), f"Images in {found.files.root} changed during the run. Run it again.")
    return Marked(data, found.probabilities)


@dataclass(frozen=True)
class Exam:
    """The test images. Nothing is chosen by them."""

    data: Labelled

    @classmethod
    def of(cls, test: Labels | None, like: Store) -> "Exam | None":
        return cls(Labelled.of(test, store_like(like, test.files))) if test else None

    @property
    def skipped(self) -> list[Skipped]:
        return self.data.store.files.skipped

    def digest(self) -> str:
        return self.data.digest()

    def mark(self, model: Model) -> Marked:
        return mark(model, self.data)

    def curves(self, encoders: dict[str, Model], train: Labelled) -> dict[str, list[FewLabels]]:
        """Accuracy against number of labels for frozen encoders, on samples that keep it quick."""
        train = train.take(draw_per_class(train.labels.targets, 40, np.random.default_rng(0)))
        test = self.data.take(np.sort(sample_rows(len(self.data), 300)))
        x, y = torch.from_numpy(train.labels.targets), torch.from_numpy(test.labels.targets)
        return {name: few_label_curve(train.features(net), x, test.features(net), y) for name, net in encoders.items()}


def all_skipped(unlabelled: Store, data: Labelled | None, exam: Exam | None) -> list[Skipped]:
    """Each once, since labelled images are often among the unlabelled ones."""
    labelled = data.store.files.skipped if data else []
    return [*dict.fromkeys(unlabelled.files.skipped + labelled + (exam.skipped if exam else []))]
