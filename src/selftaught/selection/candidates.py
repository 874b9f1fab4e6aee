"""What a candidate of `fit` is: one way from an encoder and labels to a model. The simplest is here too."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from selftaught.evaluation import Probe
from selftaught.method.base import Origin
from selftaught.model import Model
from selftaught.selection.folds import Fold
from selftaught.tasks import LinearTask, linear_task
from selftaught.tasks.labelled import Labelled


@dataclass
class Encoder:
    """A network that candidates are built on, with the labelled images that they learn from."""

    key: str  # in file names
    title: str  # a candidate's name, with {} for how it is trained
    model: Model
    origin: Origin
    data: Labelled
    pretrained: bool = False  # on the user's unlabelled images

    @property
    def task(self) -> LinearTask:
        return linear_task(self.data.labels.task)

    @cached_property
    def features(self) -> Tensor:
        """The frozen features (N, width) of the labelled images are computed once, for all folds."""
        return self.data.features(self.model)


class Candidate(ABC):
    """One way to a model. A route lists its candidates, and the ranking knows none of them by name."""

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
        """Return the model that this way gives from the fold's training labels alone. It is not yet calibrated."""

    def held_out(self, fold: Fold) -> np.ndarray:
        """Return that model's probabilities or values (held out, names) for the rest of the labelled images."""
        return self.encoder.data.take(fold.held_out).predict(self.model(fold)).outputs

    def seen(self, model: Model) -> Tensor:
        """Return the output (N, plain width) of its model's backbone for the labelled images, then any others."""
        found = model.summaries(self.encoder.data.labels.files)
        return torch.from_numpy(found.vectors[:, : model.plain_width])

    def folders(self, fold: Fold) -> list[Path]:
        """Return the folders that hold its trained model for this fold, and any that it was made from."""
        return []


class Frozen(Candidate):
    """A linear probe on the encoder's frozen features, with its penalty tuned on the training labels."""

    training = "frozen"

    def model(self, fold: Fold) -> Model:
        model = copy.deepcopy(self.encoder.model)
        model.set_readout(self.encoder.task.readout(self.encoder.data.labels), *self._probe(fold))
        return model

    def held_out(self, fold: Fold) -> np.ndarray:
        readout = self.encoder.task.readout(self.encoder.data.labels)
        return readout.activate(self._probe(fold)(self.encoder.features[fold.held_out])).numpy()

    def _probe(self, fold: Fold) -> Probe:
        return self.encoder.task.probe(self.encoder.features[fold.train], self.encoder.data.labels.take(fold.train))
