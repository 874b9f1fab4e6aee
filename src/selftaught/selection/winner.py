"""The model that `fit` keeps: the chosen candidate on all the labels, calibrated on its held-out predictions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from selftaught.features.familiar import familiarity_of
from selftaught.model import Model
from selftaught.reporting.sections import Section
from selftaught.selection.ranking import Ranking
from selftaught.selection.recall import Recall
from selftaught.tasks.labelled import LabelledPredictions
from selftaught.tasks.mistakes import SUSPECT, pictured, write_mistakes


class Winner:
    """`held_out` has the chosen candidate's predictions, once for each repeat, as `model` would calibrate them."""

    def __init__(self, ranking: Ranking, recall: Recall | None) -> None:
        self.task = ranking.task
        train = ranking.folds.data
        self.model: Model = ranking.chosen.model(ranking.folds.all_labels)
        self.held_out = ranking.held_out.get(ranking.chosen, [])
        self.suspects = []
        if self.held_out:
            self._calibrate()
            # This comes before any threshold, under which a label may differ from an answer that does not doubt it.
            self.suspects = [each for each in self.task.mistakes(self._mean()) if each.suspicion >= SUSPECT]
        if recall:
            self.model.readout = recall.readout(self.held_out)
            self.held_out = [replace(each, readout=self.model.readout) for each in self.held_out]
        self.model.familiarity = familiarity_of(ranking.chosen.seen(self.model), len(train))
        train.note_in(self.model)

    def write_mistakes(self, folder: Path, test: LabelledPredictions | None) -> Section:
        """Write the lists of mistakes and of suspect labels, and return what the report shows of them."""
        splits = {"held-out": self._mean() if self.held_out else None, "test": test}
        mistakes = {name: (self.task.mistakes(each), each.data) for name, each in splits.items() if each}
        suspects = {"held-out": (self.suspects, self.held_out[0].data)} if self.held_out else {}
        write_mistakes(folder / "mistakes.csv", mistakes)
        write_mistakes(folder / "suspect-labels.csv", suspects)
        scored = mistakes.get("test") or mistakes.get("held-out")
        return {
            "mistakes": pictured(*scored) if scored else [],
            "suspects": pictured(*suspects["held-out"]) if suspects else [],
        }

    @torch.no_grad()
    def _calibrate(self) -> None:
        factor, shifts, readout = self.task.calibration(self.held_out)
        layer = self.model.classifier.state_dict()
        self.model.set_readout(readout, factor * layer["weight"].cpu(), factor * layer["bias"].cpu() + shifts)
        scores = (factor * self.task.scores_of(torch.from_numpy(each.outputs)) + shifts for each in self.held_out)
        self.held_out = [
            LabelledPredictions(self.held_out[0].data, readout, readout.activate(x).numpy()) for x in scores
        ]

    def _mean(self) -> LabelledPredictions:
        return replace(self.held_out[0], outputs=np.mean([each.outputs for each in self.held_out], axis=0))
