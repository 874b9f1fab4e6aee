"""Which candidate to keep. The test images play no part."""

from pathlib import Path

from selftaught.evaluation.comparison import Estimate, balanced_mean, first_good
from selftaught.selection.candidates import Candidate
from selftaught.selection.folds import Folds
from selftaught.selection.storage import cross_validate


class Ranking:
    """The candidates, scored on the same folds. The first that is within `margin` standard errors of the best is kept.

    `rivals` are the best candidate that used the unlabelled images, or the chosen one if it did, and the best without.
    """

    def __init__(self, candidates: list[Candidate], margin: float, folds: Folds, folder: Path | None) -> None:
        self.folds = folds
        scored = candidates if len(folds.scored) else []
        self.held_out = {candidate: cross_validate(candidate, folds, folder) for candidate in scored}
        self.task = candidates[0].encoder.task
        self.credits = {candidate: self.task.mean_credits(repeats) for candidate, repeats in self.held_out.items()}
        strata = self.task.strata(folds.data.labels)[folds.scored]
        units = folds.units[folds.scored]
        self.estimates: dict[Candidate, Estimate] = {c: balanced_mean(self.credits[c], strata, units) for c in scored}
        if scored:
            self.chosen = candidates[first_good(list(self.credits.values()), strata, units, margin)]
        else:  # there is nothing to go by, except that random weights know nothing
            self.chosen = next(candidate for candidate in candidates if candidate.encoder.origin != "random")
        ranked = [self.chosen, *(sorted(scored, key=self.estimates.__getitem__, reverse=True) or candidates)]
        self.rivals = [next(c for c in ranked if c.uses_unlabelled == used) for used in (True, False)]
