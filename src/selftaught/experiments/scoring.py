"""Scoring a study's models, on samples that keep it quick. Settings are chosen on held-out training labels."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from selftaught.data.labels.classes import Labels
from selftaught.data.store import Store
from selftaught.engine import Outcome
from selftaught.engine.diagnosis import collapse
from selftaught.engine.monitors import health
from selftaught.engine.step import PEAK
from selftaught.errors import require
from selftaught.evaluation import accuracy, fit_logistic, knn_predict
from selftaught.evaluation.duplicates import Pictures, thumbnail_units
from selftaught.evaluation.splits import assign_folds, group_units
from selftaught.experiments.findings import REVEALING
from selftaught.model import Model
from selftaught.model.calibration import whole_images
from selftaught.tasks.labelled import Labelled
from selftaught.training.monitoring import MONITORED, stored_features
from selftaught.views import Dice, colour, filters

# Images of each split, at most.
TRAIN_IMAGES = TEST_IMAGES = 10_000
VALIDATION_IMAGES = 2000
# Changes that features may still reveal: the number of versions, and a function of the images and their versions.
CHANGES: dict[str, tuple[int, Callable[[Tensor, Tensor], Tensor]]] = {
    "colour": (2, lambda x, kind: colour.to_grey(x, kind > 0)),
    "rotation": (4, lambda x, kind: torch.stack([x.rot90(n, (2, 3)) for n in range(4)])[kind, range(len(x))]),
    "noise": (2, lambda x, kind: colour.add_noise(x, 0.05 * kind, Dice(kind.cumsum(0)).normal(*x.shape[1:]))),
    "sobel": (2, lambda x, kind: filters.sobel(x, kind > 0)),
}


@dataclass(frozen=True)
class CellScorer:
    """The labelled images that every cell of a study is scored on."""

    train: Labelled
    validation: Labelled
    test: Labelled
    unlabelled: int  # images

    @classmethod
    def of(cls, train: Labels, test: Labels, like: Store, as_of_0_3: bool = False) -> "CellScorer":
        """Decode the labelled images as those of the store `like` are, and hold some training labels out.

        A study that a release up to 0.3.0 began keeps its split, which follows from that release's rule for copies.
        """
        data = Labelled.of(train, like, test).with_every_class()
        if as_of_0_3:
            units = thumbnail_units(Pictures.of(data.store, data.rows), group_units(data.labels.stated_groups))
        else:
            units = data.units()
        held = assign_folds(data.labels.targets, units, max(5, len(data) // VALIDATION_IMAGES)) == 0
        require(held.any(), "A study holds some training labels out, so it needs at least two for each class.")
        tested = Labelled.of(test, like).sample(TEST_IMAGES)
        return cls(data.take(np.flatnonzero(~held)), data.take(np.flatnonzero(held)), tested, len(like))

    @property
    def images(self) -> int:
        """Scoring one model embeds so many images."""
        return min(len(self.train), TRAIN_IMAGES) + len(self.validation) + len(self.test)

    def scores(self, model: Model, outcome: Outcome, projected: bool, changes: list[str]) -> dict[str, float]:
        """Return a cell's measures. The accuracy is a classifier's own, or else a linear probe's."""
        projected = projected or bool(model.classes)
        validation, validation_targets = _features(model, self.validation, projected)
        test, test_targets = _features(model, self.test, projected)
        scores = _of_training(outcome) | {"parameters": model.backbone_parameters()}
        if not model.classes:
            train, targets = _features(model, self.train.sample(TRAIN_IMAGES), projected)
            scores |= {"knn": accuracy(knn_predict(train, targets, test), test_targets)} | health(train[:1024])
            probe = fit_logistic(train, targets, len(self.train.labels.classes))
            validation, test = probe(validation), probe(test)
        scores["collapsed"] = len(collapse([*outcome.history, {"step": outcome.steps} | scores], self.unlabelled))
        scores |= {name: self._revealed(model, projected, name) for name in changes if name in CHANGES}
        return {
            "accuracy": accuracy(test.argmax(1), test_targets),
            "validation": accuracy(validation.argmax(1), validation_targets),
        } | scores

    def monitor(self, model: Model) -> dict[str, float]:
        """Return a quick score for curves, which leaves the test images alone."""
        features, targets = _features(model, self.validation.sample(MONITORED))
        return {"knn": accuracy(knn_predict(*_features(model, self.train.sample(MONITORED)), features), targets)}

    def _revealed(self, model: Model, projected: bool, change: str) -> float:
        """Measure how well a linear probe tells which version of the change a test image was given."""
        count, apply = CHANGES[change]
        source = self.test.sample(REVEALING).source(model.device)
        features, versions = [], []
        for x in whole_images(source, np.arange(len(source)), model.preprocessing.size):
            for shift in range(2):
                versions.append((torch.arange(len(x), device=x.device) // 2 + shift) % count)
                features.append(model.features([apply(x, versions[-1])], model.logits if projected else None))
        train = torch.cat([torch.arange(len(part)) % 2 == 0 for part in features])  # every second image
        x, y = torch.cat(features), torch.cat(versions).cpu()
        return accuracy(fit_logistic(x[train], y[train], count)(x[~train]).argmax(1), y[~train])


def _features(model: Model, data: Labelled, projected: bool = False) -> tuple[Tensor, Tensor]:
    return stored_features(model, data.source(model.device), projected)


def _of_training(outcome: Outcome) -> dict[str, float]:
    """Average the metrics over the last tenth of the run."""
    last = outcome.history[-max(1, len(outcome.history) // 10) :]
    scores = {"epochs": outcome.epochs}
    for key, name in (("loss", "loss"), ("accuracy", "task_accuracy"), ("output_rank", "output_rank")):
        if key in last[-1]:
            scores[name] = statistics.mean(row[key] for row in last)
    if peaks := [row[PEAK] for row in outcome.history if PEAK in row]:
        scores["spike"] = max(peaks) / max(statistics.median(peaks), 1e-30)
    return scores
