"""How good the kept model is, and what the unlabelled images gained, each with its standard error."""

from functools import cached_property
from typing import Any

import numpy as np

from selftaught.evaluation.comparison import Estimate, balanced_mean
from selftaught.reporting.sections import Section
from selftaught.selection.candidates import Candidate
from selftaught.selection.ranking import Ranking
from selftaught.selection.recall import Recall
from selftaught.tasks import CLASSIFY, LinearTask
from selftaught.tasks.fitted import CandidateScore
from selftaught.tasks.labelled import LabelledPredictions
from selftaught.tasks.linear import Repeats


class Verdict:
    """The measures of a ranking: on the `test` predictions if there are any, and otherwise on its folds.

    Candidates are compared without any threshold. `kept` are the saved model's own answers for the same images.
    """

    def __init__(
        self, ranking: Ranking, test: dict[Candidate, LabelledPredictions], kept: Repeats, recall: Recall | None
    ) -> None:
        self.ranking = ranking
        self.task = ranking.task
        self.test = test
        self.kept = kept
        self.recall = recall
        self.on = "test images" if test else "held-out labels"
        self.credits = {c: self.task.mean_credits([predictions]) for c, predictions in test.items()} or ranking.credits
        folds = ranking.folds
        self.scored = folds.data.take(folds.scored)
        self.data = test[ranking.chosen].data if test else self.scored
        self.units = self.data.units() if test else folds.units[folds.scored]

    @cached_property
    def score(self) -> Estimate:
        return self.estimate(self.task.mean_credits(self.kept))

    @cached_property
    def gain(self) -> Estimate:
        """This is the lead of the candidate with unlabelled images over its rival without, image by image."""
        with_them, without = self.ranking.rivals
        return self.estimate(self.credits[with_them] - self.credits[without])

    @cached_property
    def threshold(self) -> dict[str, Any]:
        """This is the threshold of `--recall` with its cost, or else empty."""
        return self.recall.section(self.kept, self.scored.labels) if self.recall else {}

    def measures(self) -> dict[str, Any]:
        """Return the fields of `fit`'s result that say how good the kept model is."""
        if not self.kept:
            return {}
        return self.task.measures(self.kept) | {
            "measured_on": "test" if self.test else "folds",
            "measured_images": len(self.data),
            "score": self.score.value,
            "accuracy_error": self.score.error,
            "gain": self.gain.value,
            "gain_error": self.gain.error,
            "threshold": self.threshold.get("value"),
            "false_alarms": self.threshold.get("false_alarms"),
        }

    def text(self) -> str:
        """Give the headline, and say whether the unlabelled images helped."""
        if not self.kept:
            return "So few labels cannot tell how good the model is: none can be held out without losing its kind."
        rival = self.ranking.rivals[1]
        without = (
            f"the best model without them ({rival.name}: {self.task.shown(self.estimate(self.credits[rival]).value)})"
        )
        sentences = [self.task.headline(self.score, f"{len(self.data):,} {self.on}", self.measures())]
        sentences += [self.recall.text(self.threshold, self.on)] if self.recall else []
        return " ".join([*sentences, on_gain(self.gain, without, self.task)])

    def section(self) -> Section:
        """Return what the report shows of the kept model's answers."""
        if not self.kept:
            return {}
        threshold = {"threshold": self.threshold} if self.threshold else {}
        return self.task.section(self.kept, self.on) | threshold

    def row(self, candidate: Candidate) -> CandidateScore:
        """Return a candidate's row of the table."""
        value, error = self.ranking.estimates.get(candidate, (None, None))
        on_test = {}
        if candidate in self.test:
            on_test = self.task.on_test(self.test[candidate]) | {
                "test_score": self.estimate(self.credits[candidate]).value
            }
        return CandidateScore(candidate.name, candidate.encoder.model.preprocessing.size, value, error, **on_test)

    def estimate(self, credits: np.ndarray) -> Estimate:
        """Return the metric that these credits of the verdict's images add up to, with its standard error."""
        return balanced_mean(credits, self.task.strata(self.data.labels), self.units)


def on_gain(gain: Estimate, rival: str, task: LinearTask = CLASSIFY) -> str:
    """Say whether the unlabelled images helped. A difference counts when it is more than two standard errors."""
    gap = task.shown_gap(gain)
    if gain.value > 2 * gain.error:
        return f"The unlabelled images gained {gap} over {rival}."
    if gain.value < -2 * gain.error:
        return f"Learning from the unlabelled images lost {gap} to {rival}."
    side = "below" if gain.value < -5e-4 else "above" if gain.value > 5e-4 else "from"
    return f"So few cannot tell whether the unlabelled images helped: the model with them is {gap} {side} {rival}."
