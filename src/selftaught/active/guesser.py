"""A linear head that is quick enough to fit again after every label."""

from typing import Any

import torch
from torch import Tensor

from selftaught.data.files import Files
from selftaught.evaluation import Probe
from selftaught.features.ridge import Ridge, class_weights
from selftaught.features.spreading import SHARPNESS
from selftaught.model.answers import ANSWERS
from selftaught.nets.readouts import READOUTS, OneClass


class Guesser:
    """A ridge regression from `features` (N, width) to `values` (N, names), which are NaN where they are not known.

    Classes are one-hot values, and each class weighs the same.
    """

    def __init__(self, task: str, names: tuple[str, ...], features: Tensor, values: Tensor) -> None:
        self.readout = READOUTS[task](names)
        self.features = features
        weights = class_weights(values.argmax(1)) if task == OneClass.task else torch.ones(len(values))
        logits = SHARPNESS * (values - 0.5).nan_to_num()
        # Columns that are known in the same rows share one regression.
        patterns, kinds = values.isfinite().T.unique(dim=0, return_inverse=True)
        self.ridges = [
            Ridge(features, logits[:, kinds == kind], weights * known + 1e-6) for kind, known in enumerate(patterns)
        ]
        self.order = kinds.argsort(stable=True).argsort()  # from the regressions' columns back to the names'
        self.probe = Probe(*(torch.cat(part)[self.order] for part in zip(*(r.probe for r in self.ridges), strict=True)))

    def answers(self, files: Files, features: Tensor) -> Any:
        """Return the task's `Answers` for images with these features."""
        return self._answers(files, self.probe(features))

    def left_out(self, files: Files) -> Any:
        """Return the `Answers` for the labelled images, each from the head that lacks its label."""
        scores = torch.cat([ridge.left_out(self.features) for ridge in self.ridges], dim=1)
        return self._answers(files, scores[:, self.order])

    def _answers(self, files: Files, scores: Tensor) -> Any:
        arrays = {name: part.numpy() for name, part in self.readout(scores).items()}
        return ANSWERS[self.readout.task](files, self.readout.names, **arrays)
