"""Several labels an image, each of which it has, lacks, or is not known to have."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selftaught.data.labels.hints import Hints
from selftaught.data.labels.values import MARKED, Values, read_values
from selftaught.evaluation import Probe
from selftaught.evaluation.calibration import slope_and_shifts
from selftaught.evaluation.comparison import Estimate
from selftaught.evaluation.credits import average_precision_credits
from selftaught.features.regression import fit_values
from selftaught.features.spreading import Graph
from selftaught.nets.readouts import Readout, SeveralLabels
from selftaught.reporting.sections import Section
from selftaught.tasks.labelled import LabelledPredictions
from selftaught.tasks.linear import Arrays, LinearTask, Repeats
from selftaught.tasks.mistakes import Mistake

SLOPE = 6  # turns least-squares scores into logits, until held-out labels say better
LISTED = 12  # labels in a message


class Multilabel(LinearTask):
    """Labels are a sheet with a column of 1, 0 or blank for each. The metric is their mean average precision."""

    name = "multilabel"
    metric = "mean average precision"

    def read_labels(self, source: str | Path, names: Sequence[str] | None, hints: Hints) -> Values:
        return read_values(source, names, hints, MARKED)

    def summary(self, train: Any) -> str:
        labels: Values = train.labels
        counts = sorted(zip((labels.values == 1).sum(0), (labels.values >= 0).sum(0), labels.classes, strict=True))
        listed = ", ".join(f"{name} ({has:,} of {known:,})" for has, known, name in counts[:LISTED])
        return f"{len(labels):,} images with these labels: {listed}" + ", ..." * (len(counts) > LISTED)

    def unscored(self, labels: Values, scored: np.ndarray) -> list[str]:
        measurable = _measurable(labels.values[scored])
        names = ", ".join(repr(name) for number, name in enumerate(labels.classes) if number not in measurable)
        advice = "Each needs a 1 and a 0 on several images that are not copies and share no group."
        return [f"These labels are learned but could not be scored: {names}. {advice}"] if names else []

    def readout(self, labels: Values) -> SeveralLabels:
        return SeveralLabels(labels.classes)

    def probe(self, features: Tensor, labels: Values) -> Probe:
        return _as_logits(fit_values(features, torch.from_numpy(labels.values)))

    def head(self, graph: Graph, rows: Tensor, labels: Values, absent: Tensor) -> Probe:
        return _as_logits(graph.head_for_values(rows, torch.from_numpy(labels.values), absent))

    def calibration(self, held_out: Repeats) -> tuple[float, Tensor, Readout]:
        logits = self.scores_of(torch.from_numpy(np.stack([each.outputs for each in held_out])))
        labels: Any = held_out[0].data.labels
        return *slope_and_shifts(logits, torch.from_numpy(labels.values).float()), held_out[0].readout

    def scores_of(self, outputs: Tensor) -> Tensor:
        return outputs.logit(eps=1e-7)

    def credits(self, labels: Values, answers: Arrays) -> np.ndarray:
        each = list(_credits_by_label(labels, answers).values())
        return np.mean(each, axis=0) if each else np.zeros(len(labels))

    def agree(self, first: Arrays, second: Arrays) -> np.ndarray:
        return ((first["probabilities"] >= 0.5) == (second["probabilities"] >= 0.5)).all(1)

    def measures(self, repeats: Repeats) -> dict[str, Any]:
        credits = [_credits_by_label(each.data.labels, each.answers) for each in repeats]
        return {"average_precision": {name: float(np.mean([each[name] for each in credits])) for name in credits[0]}}

    def headline(self, score: Estimate, on: str, measures: dict[str, Any]) -> str:
        if not (precision := measures["average_precision"]):
            return f"No label is both present and absent among the {on}, so they cannot tell how good the model is."
        weakest = min(precision, key=precision.get)
        return (
            f"Mean average precision is {score.value:.3f} ± {score.error:.3f} on {on}. "
            f"The weakest label, {weakest}, has {precision[weakest]:.2f}."
        )

    def mistakes(self, predictions: LabelledPredictions) -> list[Mistake]:
        labels: Any = predictions.data.labels
        doubt = np.abs(predictions.outputs - labels.values)  # the probability of the opposite; NaN where not known
        found = []
        for place, column in np.argwhere(doubt > 0.5).tolist():
            states = f"not {labels.classes[column]}", labels.classes[column]
            given, confidence = int(labels.values[place, column]), float(doubt[place, column])
            found.append(Mistake(place, states[given], states[1 - given], confidence, 2 * confidence - 1))
        return found

    def section(self, repeats: Repeats, on: str) -> Section:
        labels: Any = repeats[0].data.labels
        precision = self.measures(repeats)["average_precision"]
        rows = [
            {
                "name": name,
                "average_precision": precision.get(name),
                "positives": int((column == 1).sum()),
                "labels": int((column >= 0).sum()),
            }
            for name, column in zip(labels.classes, labels.values.T, strict=True)
        ]
        return {"per_label": rows}


def _measurable(values: np.ndarray) -> list[int]:
    """List the columns that hold both a 1 and a 0."""
    return np.flatnonzero((values == 1).any(0) & (values == 0).any(0)).tolist()


def _credits_by_label(labels: Any, answers: Arrays) -> dict[str, np.ndarray]:
    return {
        labels.classes[column]: average_precision_credits(answers["probabilities"][:, column], labels.values[:, column])
        for column in _measurable(labels.values)
    }


def _as_logits(probe: Probe) -> Probe:
    return Probe(SLOPE * probe.weight, SLOPE * (probe.bias - 0.5))
