"""Regression: a number or an ordered grade for each image, with an interval."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selftaught.data.files import sample_rows
from selftaught.data.labels.hints import Hints
from selftaught.data.labels.values import NUMBERS, Values, read_values
from selftaught.errors import require
from selftaught.evaluation import Probe
from selftaught.evaluation.calibration import COVERAGE, LEAST_FOR_INTERVAL, margin
from selftaught.evaluation.comparison import Estimate
from selftaught.evaluation.credits import r2_credits
from selftaught.features.regression import fit_values
from selftaught.features.spreading import Graph
from selftaught.nets.readouts import Number, Readout
from selftaught.reporting.sections import CURVE_POINTS, Section
from selftaught.tasks.labelled import LabelledPredictions
from selftaught.tasks.linear import Arrays, LinearTask, Repeats
from selftaught.tasks.mistakes import Mistake

GRADES = 11  # whole numbers that span no more than this, and that recur, are the grades of a scale


class Regress(LinearTask):
    """Labels are a sheet with one column of numbers. The metric is the share of their variance that is explained."""

    name = "regress"
    metric = "R2"

    def read_labels(self, source: str | Path, names: Sequence[str] | None, hints: Hints) -> Values:
        labels = read_values(source, names, hints, NUMBERS)
        columns = ", ".join(labels.classes)
        require(len(labels.classes) == 1, f"--task regress learns one column. Name it with --label-column: {columns}.")
        varies = names is None or np.ptp(labels.values) > 0
        require(varies, f"Every image in {source} has the same {columns}, so R2 cannot be measured on them.")
        return labels

    def summary(self, train: Any) -> str:
        truth = _truth(train.labels)
        kind = "grades" if _scale(truth) else "values"
        return f"{len(truth):,} {kind} of {train.labels.classes[0]}, from {truth.min():g} to {truth.max():g}"

    def unscored(self, labels: Values, scored: np.ndarray) -> list[str]:
        if len(scored) >= LEAST_FOR_INTERVAL:
            return []
        return [
            f"An interval needs {LEAST_FOR_INTERVAL} labels that can be held out, and there are {len(scored)}. "
            "Until there are more, it spans all the values that were given."
        ]

    def readout(self, labels: Values) -> Number:
        truth = _truth(labels)
        return Number(labels.classes, margin=float(np.ptp(truth)), within=_scale(truth))

    def probe(self, features: Tensor, labels: Values) -> Probe:
        return fit_values(features, torch.from_numpy(labels.values))

    def head(self, graph: Graph, rows: Tensor, labels: Values, absent: Tensor) -> Probe:
        return graph.head_for_values(rows, torch.from_numpy(labels.values), absent)

    def calibration(self, held_out: Repeats) -> tuple[float, Tensor, Readout]:
        readout: Any = held_out[0].readout
        errors = np.stack(list(map(_errors, held_out)))
        if errors.shape[1] >= LEAST_FOR_INTERVAL:
            readout = replace(readout, margin=margin(errors))
        return 1.0, torch.zeros(()), readout

    def scores_of(self, outputs: Tensor) -> Tensor:
        return outputs

    def credits(self, labels: Values, answers: Arrays) -> np.ndarray:
        return r2_credits(answers["value"], _truth(labels))

    def agree(self, first: Arrays, second: Arrays) -> np.ndarray:
        """Two values agree if they differ by no more than a tenth of the interval."""
        return np.abs(first["value"] - second["value"]) <= (first["high"] - first["low"]) / 10

    def measures(self, repeats: Repeats) -> dict[str, Any]:
        return {
            "mean_absolute_error": float(np.abs(list(map(_errors, repeats))).mean()),
            "coverage": float(np.mean(list(map(_covered, repeats)))),
        }

    def headline(self, score: Estimate, on: str, measures: dict[str, Any]) -> str:
        return (
            f"R2 is {score.value:.3f} ± {score.error:.3f} on {on}; always giving the mean would score 0. "
            f"A value is off by {measures['mean_absolute_error']:.3g} on average, and the {COVERAGE:.0%} intervals "
            f"hold {measures['coverage']:.0%} of the true ones."
        )

    def mistakes(self, predictions: LabelledPredictions) -> list[Mistake]:
        """A mistake is a label outside its interval. The confidence is the share of all errors that are smaller."""
        readout: Any = predictions.readout
        truth, values, errors = _truth(predictions.data.labels), predictions.answers["value"], abs(_errors(predictions))
        smaller = np.searchsorted(np.sort(errors), errors) / len(errors)
        return [
            Mistake(n, f"{truth[n]:.10g}", f"{values[n]:.5g}", float(smaller[n]), float(1 - readout.margin / errors[n]))
            for n in np.flatnonzero(~_covered(predictions) & (errors > 0)).tolist()
        ]

    def section(self, repeats: Repeats, on: str) -> Section:
        first = repeats[0]
        points = np.stack([_truth(first.data.labels), *(first.answers[name] for name in ("value", "low", "high"))], 1)
        regression = {"column": first.readout.names[0], "r2": float(self.mean_credits(repeats).mean())}
        regression |= self.measures(repeats) | {"points": points[sample_rows(len(points), CURVE_POINTS)].tolist()}
        return {"regression": regression}


def _truth(labels: Any) -> np.ndarray:
    return labels.values[:, 0]


def _errors(predictions: LabelledPredictions) -> np.ndarray:
    return predictions.answers["value"] - _truth(predictions.data.labels)


def _covered(predictions: LabelledPredictions) -> np.ndarray:
    truth = _truth(predictions.data.labels)
    return (predictions.answers["low"] <= truth) & (truth <= predictions.answers["high"])


def _scale(truth: np.ndarray) -> tuple[float, float] | None:
    """Return the lowest and the highest grade, or None if these values are not grades."""
    are_grades = (truth % 1 == 0).all() and np.ptp(truth) < GRADES and len(truth) >= 3 * len(np.unique(truth))
    return (float(truth.min()), float(truth.max())) if are_grades else None
