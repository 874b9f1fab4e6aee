"""Which candidate to keep, and what pretraining gained. The test images play no part."""

from dataclasses import dataclass
from pathlib import Path

from selftaught.evaluation.comparison import Estimate, balanced_mean, simplest_good
from selftaught.selection.candidates import Candidate
from selftaught.selection.folds import Folds
from selftaught.selection.storage import cross_validate
from selftaught.tasks.labelled import LabelledPredictions


@dataclass(frozen=True)
class CandidateScore:
    """One row of the table of candidates."""

    name: str
    size: int
    accuracy: float | None  # balanced, on held-out folds of the labels; None if no label can be held out
    error: float | None  # one standard error
    test_accuracy: float | None  # for the chosen one, and those that need no training


class Ranking:
    """The candidates, simplest first, scored on the same folds. The simplest that is as good as the best is chosen."""

    def __init__(self, candidates: list[Candidate], folds: Folds, folder: Path) -> None:
        self.folds = folds
        self.held_out = {candidate: cross_validate(candidate, folds, folder) for candidate in candidates if folds.each}
        self.estimates: dict[Candidate, Estimate] = {}
        self.gain: Estimate | None = None
        if not folds.each:  # there is nothing to go by, except that random weights know nothing
            self.chosen = next(candidate for candidate in candidates if candidate.encoder.origin != "random")
            return
        labels = folds.data.labels.targets[folds.scored]
        units = folds.units[folds.scored]
        hits = {candidate: predictions.hits for candidate, predictions in self.held_out.items()}
        self.estimates = {candidate: balanced_mean(hits[candidate], labels, units) for candidate in candidates}
        self.chosen = candidates[simplest_good(list(hits.values()), labels, units)]
        ranked = sorted(candidates, key=self.estimates.__getitem__, reverse=True)
        best_with = next(candidate for candidate in ranked if candidate.encoder.saw_unlabelled)
        best_without = next(candidate for candidate in ranked if not candidate.encoder.saw_unlabelled)
        self.gain = balanced_mean(hits[best_with] - hits[best_without], labels, units)

    def row(self, candidate: Candidate, test: LabelledPredictions | None) -> CandidateScore:
        """Return a candidate's scores, with that of its `test` predictions if there are any."""
        accuracy, error = self.estimates.get(candidate, (None, None))
        size = candidate.encoder.model.preprocessing.size
        return CandidateScore(candidate.name, size, accuracy, error, test.scores.accuracy if test else None)


def verdict(gain: Estimate | None, labels: int) -> str:
    """Say whether pretraining helped. A difference counts when it is more than two standard errors."""
    if gain is None:
        return "So few labels cannot tell whether pretraining helped: none can be held out without losing its class."
    points = f"{100 * abs(gain.value):.1f} ± {100 * gain.error:.1f} points"
    if gain.value > 2 * gain.error:
        return f"Pretraining gained {points} over the best model without it."
    if gain.value < -2 * gain.error:
        return f"Pretraining lost {points} to the best model without it."
    side = "below" if gain.value < -5e-4 else "above" if gain.value > 5e-4 else "from"
    gap = f"the best model with it is {points} {side} the best without"
    return f"{labels:,} labels cannot tell whether pretraining helped: {gap}."
