"""Which candidate to keep, and what pretraining gained. The test images play no part."""

from dataclasses import dataclass

from selftaught.evaluation.comparison import Estimate, balanced_mean, simplest_good
from selftaught.workflows.contest import Contest, Entry
from selftaught.workflows.exam import Marked


@dataclass(frozen=True)
class Candidate:
    name: str
    size: int
    accuracy: float | None  # balanced, on held-out folds of the labels; None if no label can be held out
    error: float | None  # one standard error
    test_accuracy: float | None  # for the chosen one and the frozen ones


class Ranking:
    def __init__(self, contest: Contest) -> None:
        self.contest = contest
        self.held_out = {entry: contest.held_out(entry) for entry in contest.entries if len(contest.scored)}
        self.gain: Estimate | None = None
        if not self.held_out:  # nothing to go by, except that random weights know nothing
            self.chosen = contest.entries[0] if contest.origin != "random" else Entry("pretrained", "frozen")
            return
        labels, units = contest.data.labels.targets[contest.scored], contest.units[contest.scored]
        hits = {entry: marked.hits for entry, marked in self.held_out.items()}
        self.estimates = {entry: balanced_mean(hit, labels, units) for entry, hit in hits.items()}
        self.chosen = contest.entries[simplest_good(list(hits.values()), labels, units)]
        best_with, best_without = (
            max((entry for entry in hits if (entry.encoder == "pretrained") == used), key=self.estimates.__getitem__)
            for used in (True, False)
        )
        self.gain = balanced_mean(hits[best_with] - hits[best_without], labels, units)

    def row(self, entry: Entry, tested: Marked | None) -> Candidate:
        accuracy, error = self.estimates[entry] if self.held_out else (None, None)
        size = self.contest.encoders[entry.encoder].preprocessing.size
        return Candidate(entry.name, size, accuracy, error, tested.scores.accuracy if tested else None)
