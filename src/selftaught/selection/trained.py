"""The candidates that train a network."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from selftaught.data.batches import Images
from selftaught.engine import Budget
from selftaught.engine.loop import Diverged
from selftaught.errors import UserError
from selftaught.model import Model
from selftaught.runs.request import Request
from selftaught.selection.candidates import Candidate, Encoder, Frozen
from selftaught.selection.folds import Fold
from selftaught.training import recipes
from selftaught.training.stage import Stage


@dataclass
class Workspace:
    """What the candidates that train have in common."""

    folder: Path
    request: Request
    unlabelled: Images
    images: float = 0  # that one fine-tuning may see; the route sets it from all the candidates' costs


class FineTuned(Candidate):
    """The whole encoder, trained on the labels."""

    training = "fine-tuned"

    def __init__(self, encoder: Encoder, workspace: Workspace) -> None:
        super().__init__(encoder)
        self.workspace = workspace

    def cost(self) -> float:
        return 1

    def stage(self, fold: Fold) -> Stage:
        """Return the stage that trains this candidate's model for the fold."""
        request = self.workspace.request.for_stage("finetune")
        return recipes.finetuning(self.encoder.model, self.encoder.origin, self.encoder.data.take(fold.train), request)

    def model(self, fold: Fold) -> Model:
        stage = replace(self.stage(fold), title=f"{self.name.capitalize()}, {fold.title}")
        affordable = math.ceil(self.workspace.images / stage.method.settings.batch_size)
        try:
            stage.run(self.folders(fold)[0], Budget(steps=min(affordable, stage.usual_steps)), watch=False)
        except Diverged as error:
            name = stage.method.name
            hint = f"For this stage write --set {name}.lr or {name}.batch_size; the pretraining is kept."
            raise UserError(f"{stage.title}: {error} {hint}") from error
        return stage.model

    def folders(self, fold: Fold) -> list[Path]:
        return [self.workspace.folder / f"{self.key}-{fold.number}"]


class Distilled(FineTuned):
    """The encoder, taught on the unlabelled images by its fine-tuned self. Each fold has a teacher of its own."""

    training = "distilled"

    def __init__(self, teacher: FineTuned) -> None:
        super().__init__(teacher.encoder, teacher.workspace)
        self.teacher = teacher

    def cost(self) -> float:
        return 4 / 3  # the teacher's forward pass adds a third

    def stage(self, fold: Fold) -> Stage:
        student = Frozen(self.encoder).model(fold)
        train = self.encoder.data.take(fold.train)
        request = self.workspace.request.for_stage("distill")
        teacher = self.teacher.model(fold)
        return recipes.distillation(student, self.encoder.origin, teacher, self.workspace.unlabelled, train, request)

    def folders(self, fold: Fold) -> list[Path]:
        return super().folders(fold) + self.teacher.folders(fold)
