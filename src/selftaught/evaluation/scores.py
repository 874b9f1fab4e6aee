"""This module measures accuracy: overall, by class, and with few labels."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from selftaught.evaluation.probes import fit_ridge
from selftaught.evaluation.splits import draw_per_class

DRAWS = 10


@dataclass(frozen=True)
class FewLabels:
    """This holds a probe's test accuracy when it is trained on `labels_per_class` labels of each class."""

    labels_per_class: int
    mean: float
    std: float  # over the draws


def accuracy(predicted: Tensor, labels: Tensor) -> float:
    """Return the fraction of predictions that equal their labels."""
    return (predicted == labels).double().mean().item()


@dataclass(frozen=True)
class Scores:
    """This holds a classifier's accuracy on one set of images, overall and by class."""

    accuracy: float
    balanced_accuracy: float  # the mean of `recall`
    recall: dict[str, float]  # for each class that has images here


def score(predicted: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]) -> Scores:
    """Score predicted class numbers against the true ones."""
    hits = predicted == labels
    recall = {classes[label]: float(hits[labels == label].mean()) for label in np.unique(labels)}
    return Scores(float(hits.mean()), float(np.mean(list(recall.values()))), recall)


def few_label_curve(
    train: Tensor, train_labels: Tensor, test: Tensor, test_labels: Tensor, counts: tuple[int, ...] = (1, 3, 10, 30)
) -> list[FewLabels]:
    """Return a probe's test accuracy for each of `counts` labels a class. Every model gets the same seeded draws."""
    labels = train_labels.numpy()
    classes = int(train_labels.max()) + 1
    curve: list[FewLabels] = []
    for count in counts:
        if count >= (most := int(np.bincount(labels).max())):  # every draw would be the same
            probe = fit_ridge(train, train_labels, classes)
            return [*curve, FewLabels(most, accuracy(probe(test).argmax(1), test_labels), 0.0)]
        draws = [draw_per_class(labels, count, np.random.default_rng([count, draw])) for draw in range(DRAWS)]
        probes = (fit_ridge(train[rows], train_labels[rows], classes) for rows in draws)
        scores = [accuracy(probe(test).argmax(1), test_labels) for probe in probes]
        curve.append(FewLabels(count, float(np.mean(scores)), float(np.std(scores, ddof=1))))
    return curve
