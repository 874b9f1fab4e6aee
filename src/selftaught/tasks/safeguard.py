"""This module keeps fine-tuning from returning a classifier that is worse than the probe that it began from.

Only training labels take part, never a test image.
"""

from dataclasses import dataclass

import numpy as np

from selftaught.console import say
from selftaught.evaluation import fit_ridge
from selftaught.evaluation.comparison import balanced_mean
from selftaught.evaluation.splits import assign_folds
from selftaught.model import Model, save
from selftaught.runs.folder import Run
from selftaught.tasks.base import Guard
from selftaught.tasks.label_order import keep_label_order
from selftaught.tasks.labelled import Labelled, probed

ENOUGH = 300  # labels, from which some can be spared
HELD_OUT = (50, 1000)  # a tenth of the labels, within these bounds
FOLDS = 5


@dataclass(frozen=True)
class Safeguard(Guard):
    """A safeguard divides `labels` into those to train on, and any that are held out to judge the result."""

    labels: Labelled
    train: Labelled
    held_out: Labelled | None = None

    @classmethod
    def of(cls, labels: Labelled) -> "Safeguard":
        """Hold some labels out if there are enough. A group, or a set of copies, stays on one side."""
        if len(labels) < ENOUGH:
            return cls(labels, labels)
        wanted = int(np.clip(len(labels) // 10, *HELD_OUT))
        held = assign_folds(labels.labels.targets, labels.units(), len(labels) // wanted) == 0
        if not wanted / 2 <= held.sum() <= 2 * wanted:  # a few large groups
            return cls(labels, labels)
        return cls(labels, labels.take(np.flatnonzero(~held)), labels.take(np.flatnonzero(held)))

    @classmethod
    def for_run(cls, labels: Labelled, run: Run) -> "Safeguard":
        """Divide the labels. A run that a release up to 0.3.0 began has trained on them all, so it holds none out."""
        guard = cls.of(labels) if keep_label_order(run) else cls(labels, labels)
        if guard.held_out:
            say(f"{len(guard.held_out):,} of them are held out, to check that fine-tuning does no harm.")
        return guard

    def keep_the_better(self, tuned: Model, before: Model, run: Run) -> str:
        if objection := run.choose("objection", lambda: self.objection(tuned, before)):
            run.begin()  # the choice is written first, since the fine-tuned weights are about to go
            tuned.load_state_dict((probed(before, self.labels) if self.held_out else before).state_dict())
            save(tuned, run.folder)
        return objection

    def objection(self, tuned: Model, probe: Model) -> str:
        """Return the figures by which the fine-tuned model does worse than the probe, or "" if it does not."""
        if self.held_out:
            ours, theirs = (self.held_out.predict(model).scores.balanced_accuracy for model in (tuned, probe))
            on = f"{len(self.held_out):,} held-out labels"
        else:
            ours, theirs = self._on_training_labels(tuned, probe)
            on = "the labels that it learned from"
        if ours >= theirs - 1e-9:
            return ""
        return f"Fine-tuning reached {ours:.1%} on {on}, below a linear probe's {theirs:.1%}, so the probe is kept."

    def _on_training_labels(self, tuned: Model, probe: Model) -> tuple[float, float]:
        """Score the fine-tuned model on labels that it has seen, and a probe on the same ones, held out by folds."""
        some = self.train.per_class(max(FOLDS, HELD_OUT[1] // len(self.train.labels.classes)))
        targets, units = some.labels.targets, some.units()
        folds = assign_folds(targets, units, FOLDS)
        scored = folds >= 0
        if not scored.any():
            return 0.0, 0.0
        features = some.features(probe)  # (N, width)
        guesses = np.zeros_like(targets)
        for fold in np.unique(folds[scored]):
            fitted = fit_ridge(features[folds != fold], some.targets[folds != fold], len(some.labels.classes))
            guesses[folds == fold] = fitted(features[folds == fold]).argmax(1).numpy()
        both = some.predict(tuned).hits, guesses == targets
        ours, theirs = (balanced_mean(hits[scored], targets[scored], units[scored]).value for hits in both)
        return ours, theirs
