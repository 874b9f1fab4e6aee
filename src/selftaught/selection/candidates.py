"""The candidates of `fit`: each is one way from an encoder and labels to a classifier.

To add one, subclass `Candidate` and list it in `propose`. The ranking knows no candidate by name.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import Tensor

from selftaught.data.batches import Images
from selftaught.engine import Budget
from selftaught.engine.loop import Diverged
from selftaught.errors import UserError
from selftaught.evaluation import fit_ridge
from selftaught.method.base import Origin
from selftaught.model import Model
from selftaught.runs.request import Request
from selftaught.selection.folds import FOLDS, Fold
from selftaught.tasks.labelled import Labelled, with_probe
from selftaught.training import recipes
from selftaught.training.stage import Stage


@dataclass
class Encoder:
    """A network that candidates are built on, with the labelled images that they learn from."""

    key: str  # in file names
    title: str  # a candidate's name, with {} for how it is trained
    model: Model
    origin: Origin
    data: Labelled
    saw_unlabelled: bool = False  # it has learned from the user's unlabelled images

    @cached_property
    def features(self) -> Tensor:
        """The frozen features (N, width) of the labelled images are computed once, for all folds."""
        return self.data.features(self.model)


@dataclass(frozen=True)
class Workspace:
    """What the candidates that train have in common."""

    folder: Path
    request: Request
    unlabelled: Images
    images: float  # that all their training steps may see together


class Candidate(ABC):
    """One way to a classifier."""

    training: ClassVar[str]

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.key = f"{encoder.key}-{self.training}"
        self.name = encoder.title.format(self.training)

    def cost(self) -> float:
        """Return about how many images its training steps see, over all the folds and the final model."""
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
    """A linear probe on the encoder's frozen features."""

    training = "frozen"

    def model(self, fold: Fold) -> Model:
        return with_probe(self.encoder.model, self.encoder.features[fold.train], self.encoder.data.take(fold.train))

    def held_out(self, fold: Fold) -> np.ndarray:
        features, data = self.encoder.features, self.encoder.data
        probe = fit_ridge(features[fold.train], data.targets[fold.train], len(data.labels.classes))
        return probe(features[fold.held_out]).softmax(1).numpy()


class FineTuned(Candidate):
    """The whole encoder, trained on the labels."""

    training = "fine-tuned"
    share = 0.6 / (2 * FOLDS + 1)  # of the workspace's images, for each model: two encoders' folds, and the winner

    def __init__(self, encoder: Encoder, workspace: Workspace) -> None:
        super().__init__(encoder)
        self.workspace = workspace
        self.trained: dict[int, Model] = {}

    def cost(self) -> float:
        return self.share * self.workspace.images * (FOLDS + 1)

    def stage(self, fold: Fold) -> Stage:
        """Return the stage that trains this candidate's model for the fold."""
        request = self.workspace.request.for_stage("finetune")
        return recipes.finetuning(self.encoder.model, self.encoder.origin, self.encoder.data.take(fold.train), request)

    def model(self, fold: Fold) -> Model:
        if fold.number not in self.trained:
            stage = replace(self.stage(fold), title=f"{self.name.capitalize()}, {fold.title}")
            affordable = math.ceil(self.share * self.workspace.images / stage.method.settings.batch_size)
            try:
                stage.run(self.folders(fold)[0], Budget(steps=min(affordable, stage.usual_steps)), watch=False)
            except Diverged as error:
                name = stage.method.name
                hint = f"For this stage write --set {name}.lr or {name}.batch_size; the pretraining is kept."
                raise UserError(f"{stage.title}: {error} {hint}") from error
            self.trained[fold.number] = stage.model
        return self.trained[fold.number]

    def folders(self, fold: Fold) -> list[Path]:
        return [self.workspace.folder / f"{self.key}-{fold.number}"]


class Distilled(FineTuned):
    """The encoder, taught on the unlabelled images by its fine-tuned self. Each fold has a teacher of its own."""

    training = "distilled"
    share = 0.4 / (FOLDS + 1) / (4 / 3)  # the teacher's forward pass adds a third

    def __init__(self, teacher: FineTuned) -> None:
        super().__init__(teacher.encoder, teacher.workspace)
        self.teacher = teacher

    def stage(self, fold: Fold) -> Stage:
        student = Frozen(self.encoder).model(fold)
        train = self.encoder.data.take(fold.train)
        request = self.workspace.request.for_stage("distill")
        teacher = self.teacher.model(fold)
        return recipes.distillation(student, self.encoder.origin, teacher, self.workspace.unlabelled, train, request)

    def folders(self, fold: Fold) -> list[Path]:
        return super().folders(fold) + self.teacher.folders(fold)


def propose(native: Encoder | None, start: Encoder, pretrained: Encoder, workspace: Workspace) -> list[Candidate]:
    """List the candidates, simplest first. `native` is the starting weights at the size that they were trained at."""
    teacher = FineTuned(pretrained, workspace)
    candidates = [Frozen(start), FineTuned(start, workspace), Frozen(pretrained), teacher, Distilled(teacher)]
    return [Frozen(native), *candidates] if native else candidates
