"""This module makes seeded choices among labelled rows: samples and folds."""

import numpy as np


def draw_per_class(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted rows of `count` images from each class, or of all that a smaller class has."""
    rows = rng.permutation(len(labels))
    return np.sort(np.concatenate([rows[labels[rows] == label][:count] for label in np.unique(labels)]))


def group_units(groups: np.ndarray) -> np.ndarray:
    """Return each row's unit: a number below N that the rows of one named group share. "" is no group."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.where(groups == "", np.arange(len(groups)), first[inverse])


def assign_folds(labels: np.ndarray, units: np.ndarray, folds: int, seed: int = 0) -> np.ndarray:
    """Return a fold for each row, balanced by class. Rows with the same number in `units` share a fold.

    A class that would lie wholly in one fold could not be learned without it. Its units get -1: always trained on.
    """
    _, unit = np.unique(units, return_inverse=True)
    members = np.split(np.argsort(unit, kind="stable"), np.bincount(unit).cumsum()[:-1])
    shuffled = [members[index] for index in np.random.default_rng(seed).permutation(len(members))]
    held = np.zeros((labels.max() + 1, folds))  # (classes, folds): the rows of each class in each fold
    sizes = np.zeros(folds)
    fold = np.empty(len(labels), int)
    for rows in sorted(shuffled, key=len, reverse=True):
        # The fold that has least of these classes; among equals, the smallest.
        fold[rows] = chosen = (held[labels[rows]].sum(0) + sizes / (len(labels) + 1)).argmin()
        np.add.at(held[:, chosen], labels[rows], 1)
        sizes[chosen] += len(rows)
    confined = (held > 0).sum(1) == 1
    return np.where(np.isin(unit, unit[confined[labels]]), -1, fold)
