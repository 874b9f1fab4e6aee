"""The folds of the labels that all candidates are scored on."""

from dataclasses import dataclass

import numpy as np

from selftaught.evaluation.splits import assign_folds
from selftaught.tasks.labelled import Labelled

FOLDS = 3


@dataclass(frozen=True)
class Fold:
    """One division of the labels into those to learn from and those to predict. Both are places in the labels."""

    number: int
    train: np.ndarray
    held_out: np.ndarray

    @property
    def title(self) -> str:
        return f"fold {self.number + 1} of {FOLDS}" if len(self.held_out) else "all labels"


class Folds:
    """The labels cut into folds. A group, or a set of copies, stays within one."""

    def __init__(self, data: Labelled, seed: int) -> None:
        self.data = data
        self.units = data.units()
        self.numbers = assign_folds(data.labels.targets, self.units, FOLDS, seed)  # -1 is never held out
        self.scored = np.flatnonzero(self.numbers >= 0)
        self.each = [self._without(int(number)) for number in np.unique(self.numbers[self.scored])]
        self.all_labels = self._without(FOLDS)  # that fold is empty

    def warnings(self) -> list[str]:
        """Name the classes that no fold can hold out."""
        labels = self.data.labels
        names = ", ".join(repr(labels.classes[n]) for n in np.setdiff1d(labels.targets, labels.targets[self.scored]))
        advice = "Each needs labels on two images that are not copies and share no group. Check for typing errors."
        return [f"These classes are learned but could not be scored: {names}. {advice}"] if names else []

    def _without(self, number: int) -> Fold:
        return Fold(number, np.flatnonzero(self.numbers != number), np.flatnonzero(self.numbers == number))
