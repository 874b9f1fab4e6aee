"""What the report sets beside the verdict of `fit`. Each figure is in the verdict's metric, on the verdict's images."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from selftaught.data.files import Files
from selftaught.model import Model
from selftaught.reporting.sections import Section, of_scored
from selftaught.selection.route import Route
from selftaught.selection.verdict import Verdict
from selftaught.tasks.labelled import LabelledPredictions, probed

DRAWS = 5  # of the labels, for each point of a curve on test images; on folds, each fold has one
POINTS = 4
FEWEST_LABELS, MOST_LABELS = 4, 500  # at a point of a curve; more would be slow


def of_learning(route: Route, verdict: Verdict) -> Section:
    """Return the route's section, with the two rivals' scores and how a probe's grows with more labels."""
    section = route.section()
    section |= _guessed(route, section["points"])
    if not verdict.kept:
        return section
    section |= of_scored(verdict.data.labels.files)
    rivals = verdict.ranking.rivals
    scores = [verdict.estimate(verdict.credits[rival]) for rival in rivals]
    section["rivals"] = [
        {"name": rival.name, "score": score.value, "error": score.error}
        for rival, score in zip(rivals, scores, strict=True)
    ]
    encoders = {"before": rivals[1].encoder.model, "after": route.after}
    return section | {"curves": {when: _curve(encoder, verdict) for when, encoder in encoders.items()}}


def _guessed(route: Route, points: list[Section]) -> Section:
    """Give each image on the map the class that a probe guesses. The kept model may need a slow pass over them."""
    if not route.train.labels.exclusive:
        return {}
    files = Files.of(route.store.files.root, (point["path"] for point in points))
    answers = probed(route.after, route.train).predict(files, tile=0)
    guesses = dict(zip(answers.paths, answers.labels, strict=True))
    return {"guessed": True, "points": [point | {"label": guesses.get(point["path"])} for point in points]}


def _curve(encoder: Model, verdict: Verdict) -> list[Section]:
    """Score a probe on about an eighth, a quarter, a half and all of the labels."""
    train = verdict.ranking.folds.data
    features = train.features(encoder)
    test = verdict.data.features(encoder) if verdict.test else None
    shares = min(1, MOST_LABELS / len(train)) * 0.5 ** np.arange(POINTS)[::-1]
    # Each class keeps a label, so two shares may come to the same number.
    by_count = {len(_draw(train.labels.targets, np.arange(len(train)), share, 0)): share for share in shares}
    curve = []
    for count, share in by_count.items():
        if count >= FEWEST_LABELS:
            score = verdict.estimate(verdict.task.mean_credits(list(_predictions(verdict, features, test, share))))
            curve.append({"labels": count, "mean": score.value, "error": score.error})
    return [point for point in curve if math.isfinite(point["mean"])]


def _predictions(
    verdict: Verdict, features: Tensor, test: Tensor | None, share: float
) -> Iterator[LabelledPredictions]:
    """Yield predictions for the verdict's images, by probes that learn from this share of the labels."""
    folds = verdict.ranking.folds
    labels = folds.data.labels
    readout = verdict.task.readout(labels)

    def outputs(allowed: np.ndarray, seed: int, queries: Tensor) -> np.ndarray:
        rows = _draw(labels.targets, allowed, share, seed)
        return readout.activate(verdict.task.probe(features[rows], labels.take(rows))(queries)).numpy()

    if test is not None:
        for seed in range(DRAWS if share < 1 else 1):
            yield LabelledPredictions(verdict.data, readout, outputs(folds.all_labels.train, seed, test))
        return
    held_out = np.zeros((len(labels), len(readout.names)), np.float32)
    for fold in folds.repeats[0]:
        held_out[fold.held_out] = outputs(fold.train, fold.number, features[fold.held_out])
    yield LabelledPredictions(verdict.data, readout, held_out[folds.scored])


def _draw(targets: np.ndarray, allowed: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Return `allowed` rows that come to this share of each class's labels, and at least one."""
    shuffled = np.random.default_rng(seed).permutation(allowed)
    counts = np.maximum(1, np.round(share * np.bincount(targets))).astype(int)
    return np.concatenate([shuffled[targets[shuffled] == number][:count] for number, count in enumerate(counts)])
