"""Seeded choices among labelled rows."""

import numpy as np


def draw_per_class(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The sorted rows of `count` from each class, or of all that a smaller class has."""
    rows = rng.permutation(len(labels))
    return np.sort(np.concatenate([rows[labels[rows] == label][:count] for label in np.unique(labels)]))


def assign_folds(labels: np.ndarray, groups: np.ndarray, folds: int, seed: int = 0) -> np.ndarray:
    """A fold for each row, balanced by class. Rows that share a group's name share a fold; "" is no group.

    A class that would lie wholly in one fold could not be learned without it. Its groups get -1: always trained on.
    """
    _, unit = np.unique(groups, return_inverse=True)
    alone = groups == ""
    _, unit = np.unique(np.where(alone, len(groups) + np.arange(len(groups)), unit), return_inverse=True)
    members = np.split(np.argsort(unit, kind="stable"), np.bincount(unit).cumsum()[:-1])
    shuffled = [members[index] for index in np.random.default_rng(seed).permutation(len(members))]
    held, sizes = np.zeros((labels.max() + 1, folds)), np.zeros(folds)
    fold = np.empty(len(labels), int)
    for rows in sorted(shuffled, key=len, reverse=True):
        # The fold that has least of these classes; among equals, the smallest.
        fold[rows] = chosen = (held[labels[rows]].sum(0) + sizes / (len(labels) + 1)).argmin()
        np.add.at(held[:, chosen], labels[rows], 1)
        sizes[chosen] += len(rows)
    confined = (held > 0).sum(1) == 1
    return np.where(np.isin(unit, unit[confined[labels]]), -1, fold)
