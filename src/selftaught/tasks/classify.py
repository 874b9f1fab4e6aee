"""Classification: one class for each image."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selftaught.data.labels.classes import Labels, read_labels
from selftaught.data.labels.hints import Hints
from selftaught.data.store import open_store
from selftaught.data.survey import typical_side
from selftaught.evaluation import Probe, fit_ridge
from selftaught.evaluation.calibration import sharpness
from selftaught.evaluation.comparison import Estimate
from selftaught.features.spreading import SHARPNESS, Graph
from selftaught.method import Finetune
from selftaught.model import Model
from selftaught.model.size import stored_side
from selftaught.nets.readouts import OneClass, Readout
from selftaught.reporting import sections
from selftaught.runs.folder import Run
from selftaught.runs.options import SupervisedOptions
from selftaught.runs.request import Request
from selftaught.tasks.base import Assessment, SupervisedTask
from selftaught.tasks.labelled import Labelled, LabelledPredictions, as_listed, draw_labels, few_label_curves, probed
from selftaught.tasks.linear import Arrays, LinearTask, Repeats
from selftaught.tasks.mistakes import Mistake
from selftaught.tasks.safeguard import Safeguard

MORE_LABELS = 1.1  # the kept model learns from more labels than any fold's, and so may be this much surer


class Classify(LinearTask, SupervisedTask[Labels]):
    """Labels are class folders or a CSV. The head is linear, the loss cross-entropy, and the metric accuracy."""

    name = "classify"
    metric = "balanced accuracy"
    method = Finetune
    takes_recall = True

    def read_labels(self, source: str | Path, names: Sequence[str] | None, hints: Hints) -> Labels:
        return read_labels(source, names, hints)

    def draw(self, labels: Labels, request: Request[SupervisedOptions]) -> np.ndarray:
        return draw_labels(labels, request.options.labels_per_class, request.options.label_fraction, request.seed)

    def summary(self, train: Labelled) -> str:
        return train.summary()

    def unscored(self, labels: Labels, scored: np.ndarray) -> list[str]:
        names = ", ".join(repr(labels.classes[n]) for n in np.setdiff1d(labels.targets, labels.targets[scored]))
        advice = "Each needs labels on two images that are not copies and share no group. Check for typing errors."
        return [f"These classes are learned but could not be scored: {names}. {advice}"] if names else []

    def readout(self, labels: Labels) -> OneClass:
        return OneClass(labels.classes)

    def probe(self, features: Tensor, labels: Labels) -> Probe:
        return fit_ridge(features, torch.from_numpy(labels.targets), len(labels.classes))

    def head(self, graph: Graph, rows: Tensor, labels: Labels, absent: Tensor) -> Probe:
        weight, bias = graph.head(rows, torch.from_numpy(labels.targets), len(labels.classes), absent)
        return Probe(SHARPNESS * weight, SHARPNESS * bias)

    def calibration(self, held_out: Repeats) -> tuple[float, Tensor, Readout]:
        logits = self.scores_of(torch.from_numpy(np.stack([each.outputs for each in held_out])))
        return MORE_LABELS * sharpness(logits, held_out[0].data.targets), torch.zeros(()), held_out[0].readout

    def scores_of(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(min=1e-37).log()

    def credits(self, labels: Labels, answers: Arrays) -> np.ndarray:
        return (answers["label"] == labels.targets).astype(float)

    def strata(self, labels: Labels) -> np.ndarray:
        return labels.targets

    def agree(self, first: Arrays, second: Arrays) -> np.ndarray:
        return first["label"] == second["label"]

    def shown(self, value: float) -> str:
        return f"{value:.1%}"

    def shown_gap(self, gap: Estimate) -> str:
        return f"{100 * abs(gap.value):.1f} ± {100 * gap.error:.1f} points"

    def measures(self, repeats: Repeats) -> dict[str, Any]:
        hits, labels = self.mean_credits(repeats), repeats[0].data.labels
        recall = {labels.classes[n]: float(hits[labels.targets == n].mean()) for n in np.unique(labels.targets)}
        return {
            "accuracy": float(hits.mean()),
            "balanced_accuracy": float(np.mean([*recall.values()])),
            "recall": recall,
        }

    def headline(self, score: Estimate, on: str, measures: dict[str, Any]) -> str:
        recall = measures["recall"]
        weakest = min(recall, key=recall.get)
        return (
            f"Balanced accuracy is {score.value:.1%} ± {100 * score.error:.1f} on {on}. The weakest class, {weakest}, "
            f"has {recall[weakest]:.0%}; always giving one answer would score {1 / len(recall):.0%}."
        )

    def on_test(self, predictions: LabelledPredictions) -> dict[str, float]:
        scores = predictions.scores
        return {"test_accuracy": scores.accuracy, "test_balanced_accuracy": scores.balanced_accuracy}

    def mistakes(self, predictions: LabelledPredictions) -> list[Mistake]:
        labels, decided = predictions.data.labels, predictions.answers["label"]
        found = []
        for place in np.flatnonzero(decided != labels.targets).tolist():
            pair = [labels.targets[place], decided[place]]
            given, predicted = predictions.outputs[place, pair].tolist()
            names = [labels.classes[number] for number in pair]
            found.append(Mistake(place, names[0], names[1], predicted, predicted - given))
        return found

    def section(self, repeats: Repeats, on: str) -> sections.Section:
        return sections.of_classes(repeats[0].data.labels, np.stack([each.answers["label"] for each in repeats]), on)

    # Fine-tuning

    def load(self, model: Model, train: Labels, test: Labels | None, request: Any, run: Run) -> tuple[Labelled, Any]:
        side = stored_side(model.preprocessing.size, typical_side(train.files))
        store = open_store(train.files.take(as_listed(train.files)), side, model.preprocessing.pixels)
        return Labelled.of(train, store, test).with_every_class(), test and Labelled.of(test, store)

    def guard(self, train: Labelled, run: Run) -> Safeguard:
        return Safeguard.for_run(train, run)

    def with_head(self, model: Model, settings: Any, train: Labelled) -> Finetune:
        # The classifier starts as a linear probe, so that its first gradients do not wreck the features.
        return Finetune(probed(model, train), settings)

    def assess(
        self, method: Finetune, before: Model, train: Labelled, test: Labelled | None, folder: Path
    ) -> Assessment:
        if test is None:
            return Assessment(
                "The classifier is trained, but not measured: give --test, or use fit, which holds labels out."
            )
        predictions = test.predict(method.model)
        scores = predictions.scores
        balanced = f"{scores.balanced_accuracy:.1%} with each class weighing the same"
        verdict = f"The classifier is right on {scores.accuracy:.1%} of {len(test):,} test images ({balanced})."
        section = predictions.section() | sections.of_curves(few_label_curves({"before": before}, train, test))
        return Assessment(verdict, asdict(scores), section, test.skipped, test.left_out)
