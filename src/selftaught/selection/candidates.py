"""What a candidate of `fit` is: one way from an encoder and labels to a classifier. The simplest is here too."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from selftaught.evaluation import fit_ridge
from selftaught.method.base import Origin
from selftaught.model import Model
from selftaught.selection.folds import Fold
from selftaught.tasks.labelled import Labelled, with_probe


@dataclass
class Encoder:
    """A network that candidates are built on, with the labelled images that they learn from."""

    key: str  # in file names
    title: str  # a candidate's name, with {} for how it is trained
    model: Model
    origin: Origin
    data: Labelled
    pretrained: bool = False  # on the user's unlabelled images

    @cached_property
    def features(self) -> Tensor:
        """The frozen features (N, width) of the labelled images are computed once, for all folds."""
        return self.data.features(self.model)


class Candidate(ABC):
    """One way to a classifier. A route lists its candidates, and the ranking knows none of them by name."""

    training: ClassVar[str]

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.key = f"{encoder.key}-{self.training}"
        self.name = encoder.title.format(self.training)
        self.uses_unlabelled = encoder.pretrained

    def cost(self) -> float:
        """Return what training one of its models costs, against one fine-tuning. One in closed form costs nothing."""
        return 0

    @abstractmethod
    def model(self, fold: Fold) -> Model:
        """Return the classifier that this way gives from the fold's training labels alone."""

    def held_out(self, fold: Fold) -> np.ndarray:
        """Return that classifier's probabilities (held out, classes) for the rest of the labelled images."""
        return self.encoder.data.take(fold.held_out).predict(self.model(fold)).probabilities

    def folders(self, fold: Fold) -> list[Path]:
        """Return the folders that hold its trained model for this fold, and any that it was made from."""
        return []


class Frozen(Candidate):
    """A linear probe on the encoder's frozen features, with its penalty tuned on the training labels."""

    training = "frozen"

    def model(self, fold: Fold) -> Model:
        return with_probe(self.encoder.model, self.encoder.features[fold.train], self.encoder.data.take(fold.train))

    def held_out(self, fold: Fold) -> np.ndarray:
        features, data = self.encoder.features, self.encoder.data
        probe = fit_ridge(features[fold.train], data.targets[fold.train], len(data.labels.classes))
        return torch.softmax(probe(features[fold.held_out]), 1).numpy()
