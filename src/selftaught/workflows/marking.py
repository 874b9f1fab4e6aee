"""Scoring a study's models, on samples that keep it quick. Settings are chosen on held-out training labels."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from selftaught.data.files import sample_rows
from selftaught.data.labels.classes import Labels
from selftaught.data.store import Store
from selftaught.engine import Outcome
from selftaught.engine.diagnosis import collapse
from selftaught.engine.monitors import health
from selftaught.engine.step import PEAK
from selftaught.errors import require
from selftaught.evaluation import accuracy, fit_logistic, knn_predict
from selftaught.evaluation.duplicates import copies, fingerprints, join
from selftaught.evaluation.splits import assign_folds, group_units
from selftaught.experiments.findings import REVEALING
from selftaught.model import Model
from selftaught.model.calibration import whole_images
from selftaught.views import Dice, colour, filters
from selftaught.workflows.labelled import Labelled
from selftaught.workflows.start import store_like

PROBED, VALIDATED, TESTED, GLANCED = 10_000, 2000, 10_000, 1000  # images, at most
# Changes that features may still reveal, each given the images and which of its classes to apply.
CHANGES: dict[str, tuple[int, Callable[[Tensor, Tensor], Tensor]]] = {
    "colour": (2, lambda x, kind: colour.to_grey(x, kind > 0)),
    "rotation": (4, lambda x, kind: torch.stack([x.rot90(n, (2, 3)) for n in range(4)])[kind, range(len(x))]),
    "noise": (2, lambda x, kind: colour.add_noise(x, 0.05 * kind, Dice(kind.cumsum(0)).normal(*x.shape[1:]))),
    "sobel": (2, lambda x, kind: filters.sobel(x, kind > 0)),
}


@dataclass(frozen=True)
class Marker:
    train: Labelled
    validation: Labelled
    test: Labelled
    unlabelled: int  # images

    @classmethod
    def of(cls, known: Labels, asked: Labels, like: Store) -> "Marker":
        data, test = (
            Labelled.of(known, store_like(like, known.files), asked),
            Labelled.of(asked, store_like(like, asked.files)),
        )
        data.require_classes()
        prints = fingerprints(data.store.images)[data.rows]
        units = join(group_units(data.labels.groups), copies(prints, prints))
        held = assign_folds(data.labels.targets, units, max(5, len(data) // VALIDATED)) == 0
        require(held.any(), "A study holds some training labels out, so it needs at least two for each class.")
        return cls(data.take(np.flatnonzero(~held)), data.take(np.flatnonzero(held)), _sample(test, TESTED), len(like))

    @property
    def images(self) -> int:
        """That one model's scoring embeds."""
        return min(len(self.train), PROBED) + len(self.validation) + len(self.test)

    def scores(self, model: Model, outcome: Outcome, projected: bool, changes: list[str]) -> dict[str, float]:
        """A classifier's own accuracy, or else a linear probe's."""
        read = model.logits if model.classes or projected else model.forward
        (held, held_y), (test, test_y) = (_features(model, read, part) for part in (self.validation, self.test))
        scores = _of_training(outcome) | {"parameters": sum(weight.numel() for weight in model.backbone.parameters())}
        if not model.classes:
            x, y = _features(model, read, _sample(self.train, PROBED))
            scores |= {"knn": accuracy(knn_predict(x, y, test), test_y)} | health(x[:1024])
            probe = fit_logistic(x, y, len(self.train.labels.classes))
            held, test = probe(held), probe(test)
        scores["collapsed"] = len(collapse([*outcome.history, {"step": outcome.steps} | scores], self.unlabelled))
        scores |= {name: self.revealed(model, read, name) for name in changes if name in CHANGES}
        return {"accuracy": accuracy(test.argmax(1), test_y), "validation": accuracy(held.argmax(1), held_y)} | scores

    def glance(self, model: Model) -> dict[str, float]:
        """A quick score for curves, which leaves the test images alone."""
        known, held = (
            _features(model, model.forward, _sample(part, GLANCED)) for part in (self.train, self.validation)
        )
        return {"knn": accuracy(knn_predict(*known, held[0]), held[1])}

    def revealed(self, model: Model, read: Callable[[Tensor], Tensor], change: str) -> float:
        """How well a linear probe tells which version of the change a test image was given."""
        (classes, apply), source = CHANGES[change], _sample(self.test, REVEALING).source(model.device)
        features, kinds = [], []
        for x in whole_images(source, np.arange(len(source)), model.preprocessing.size):
            for shift in range(2):
                kinds.append((torch.arange(len(x), device=x.device) // 2 + shift) % classes)
                features.append(model.features([apply(x, kinds[-1])], read))
        taught = torch.cat([torch.arange(len(part)) % 2 == 0 for part in features])  # every second image
        x, y = torch.cat(features), torch.cat(kinds).cpu()
        return accuracy(fit_logistic(x[taught], y[taught], classes)(x[~taught]).argmax(1), y[~taught])


def _sample(data: Labelled, count: int) -> Labelled:
    return data.take(np.sort(sample_rows(len(data), count)))


def _features(model: Model, read: Callable[[Tensor], Tensor], data: Labelled) -> tuple[Tensor, Tensor]:
    return data.stored_features(model, read), torch.from_numpy(data.labels.targets)


def _of_training(outcome: Outcome) -> dict[str, float]:
    """Means over the last tenth of the run."""
    last, scores = outcome.history[-max(1, len(outcome.history) // 10) :], {"epochs": outcome.epochs}
    for key, name in (("loss", "loss"), ("accuracy", "task_accuracy"), ("output_rank", "output_rank")):
        if key in last[-1]:
            scores[name] = statistics.mean(row[key] for row in last)
    if peaks := [row[PEAK] for row in outcome.history if PEAK in row]:
        scores["spike"] = max(peaks) / max(statistics.median(peaks), 1e-30)
    return scores
