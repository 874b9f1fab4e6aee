"""How good the chosen classifier is, and what the unlabelled images gained, each with its standard error."""

import numpy as np

from selftaught.evaluation.comparison import Estimate, balanced_mean
from selftaught.selection.candidates import Candidate
from selftaught.selection.ranking import Ranking
from selftaught.tasks.fitted import CandidateScore
from selftaught.tasks.labelled import Labelled, LabelledPredictions

METRIC = "balanced accuracy"


class Verdict:
    """The measures of a ranking: on the `test` predictions if there are any, and otherwise on its folds."""

    def __init__(self, ranking: Ranking, test: dict[Candidate, LabelledPredictions]) -> None:
        self.ranking = ranking
        self.test = test
        self.on = "test images" if test else "held-out labels"
        self.hits = {candidate: predictions.hits for candidate, predictions in test.items()} or ranking.hits
        folds = ranking.folds
        self.data: Labelled = test[ranking.chosen].data if test else folds.data.take(folds.scored)
        self.units = self.data.units() if test else folds.units[folds.scored]

    @property
    def gain(self) -> Estimate | None:
        """This is the lead of the candidate with unlabelled images over its rival without, image by image."""
        with_them, without = self.ranking.rivals
        return self._mean(self.hits[with_them] - self.hits[without]) if self.hits else None

    def measures(self) -> dict:
        """Return the fields of `fit`'s result that say how good the chosen classifier is."""
        if not (gain := self.gain):
            return {}
        hits = self.hits[self.ranking.chosen]
        labels = self.data.labels
        score = self._mean(hits)
        return {
            "measured_on": "test" if self.test else "folds",
            "measured_images": len(hits),
            "score": score.value,
            "accuracy_error": score.error,
            "accuracy": float(hits.mean()),
            "balanced_accuracy": score.value,
            "recall": {labels.classes[n]: float(hits[labels.targets == n].mean()) for n in np.unique(labels.targets)},
            "gain": gain.value,
            "gain_error": gain.error,
        }

    def text(self) -> str:
        """Give the headline, and say whether the unlabelled images helped."""
        if not (gain := self.gain):
            return (
                "So few labels cannot tell how good the classifier is: none can be held out without losing its class."
            )
        measures = self.measures()
        recall = measures["recall"]
        weakest = min(recall, key=recall.get)
        rival = self.ranking.rivals[1]
        return (
            f"{METRIC.capitalize()} is {measures['score']:.1%} ± {100 * measures['accuracy_error']:.1f} on "
            f"{len(self.data):,} {self.on}. The weakest class, {weakest}, has {recall[weakest]:.0%}; always giving one "
            f"answer would score {1 / len(recall):.0%}. "
            + on_gain(gain, f"the best model without them ({rival.name}: {self._mean(self.hits[rival]).value:.1%})")
        )

    def row(self, candidate: Candidate) -> CandidateScore:
        """Return a candidate's row of the table."""
        accuracy, error = self.ranking.estimates.get(candidate, (None, None))
        test = self.test[candidate].scores if candidate in self.test else None
        on_test = (test.accuracy, test.balanced_accuracy) if test else (None, None)
        return CandidateScore(candidate.name, candidate.encoder.model.preprocessing.size, accuracy, error, *on_test)

    def _mean(self, values: np.ndarray) -> Estimate:
        return balanced_mean(values, self.data.labels.targets, self.units)


def on_gain(gain: Estimate, rival: str) -> str:
    """Say whether the unlabelled images helped. A difference counts when it is more than two standard errors."""
    points = f"{100 * abs(gain.value):.1f} ± {100 * gain.error:.1f} points"
    if gain.value > 2 * gain.error:
        return f"The unlabelled images gained {points} over {rival}."
    if gain.value < -2 * gain.error:
        return f"Learning from the unlabelled images lost {points} to {rival}."
    side = "below" if gain.value < -5e-4 else "above" if gain.value > 5e-4 else "from"
    return f"So few cannot tell whether the unlabelled images helped: the model with them is {points} {side} {rival}."
