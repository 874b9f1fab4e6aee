"""The folds of the labels that all candidates are scored on."""

from dataclasses import dataclass

import numpy as np

from selftaught.evaluation.splits import assign_folds
from selftaught.tasks.labelled import Labelled


@dataclass(frozen=True)
class Fold:
    """One division of the labels into those to learn from and those to predict. Both are places in the labels."""

    number: int
    title: str
    train: np.ndarray
    held_out: np.ndarray


class Folds:
    """The labels cut into `count` folds, in `repeats` different ways. A group, or a set of copies, stays within one."""

    def __init__(self, data: Labelled, seed: int, count: int, repeats: int = 1) -> None:
        self.data = data
        self.units = data.units()
        # (repeats, labels), with -1 for a label that cannot be held out without losing its class
        self.numbers = np.stack(
            [assign_folds(data.labels.targets, self.units, count, seed + n) for n in range(repeats)]
        )
        self.scored = np.flatnonzero((self.numbers >= 0).all(0))
        self.repeats = [
            [_without(numbers, int(n), f"fold {n + 1} of {count}") for n in np.unique(numbers[self.scored])]
            for numbers in self.numbers
        ]
        self.all_labels = _without(self.numbers[0], count, "all labels")  # that fold is empty


def _without(numbers: np.ndarray, number: int, title: str) -> Fold:
    return Fold(number, title, np.flatnonzero(numbers != number), np.flatnonzero(numbers == number))
