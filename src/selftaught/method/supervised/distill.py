"""Distillation: a student learns a frozen teacher's classes, or its features, on unlabelled images.

Both see the same crop. Only the student's is distorted, so it has to see through what the teacher is spared.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.supervised import feature_match, soft_labels
from selftaught.method.base import Job
from selftaught.method.limits import Share, Temperature
from selftaught.method.optim import USUAL
from selftaught.method.supervised.finetune import MILD, Finetune, FinetuneSettings
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer
from selftaught.views import Dice, resize, unit_range


@dataclass(frozen=True)
class DistillSettings(FinetuneSettings):
    """These settings soften the teacher's classes, and weigh true labels against them."""

    temperature: Temperature = 1.0
    label_weight: Share = 0.1  # of true labels against the teacher's, where there are any

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.head_layer, "head_layer is for finetune. A student's classifier reads its backbone.")


class Distill(Finetune):
    """Distillation trains `model` to give a frozen teacher's classes, or its features if it has no classes."""

    name = "distill"
    summary = "Teach a student a teacher's classes or features, on unlabelled images."
    public_start = True
    settings: DistillSettings

    @classmethod
    def defaults(cls, job: Job) -> DistillSettings:
        lr = {"random": 0.04, "trained": 0.01, "adapted": 0.003}[job.start]
        optim = Finetune.defaults(job).optim if job.needs_low_lr else replace(USUAL["muon"], lr=lr)
        # Crops are large: the teacher's outputs for small ones cost the student several points.
        return DistillSettings(replace(MILD, area=(0.8, 1.0)), optim, job.batch(64), label_smoothing=0.0)

    def __init__(self, model: Model, settings: DistillSettings, teacher: Model) -> None:
        super().__init__(model, settings)
        self.teacher = teacher.requires_grad_(False)
        if not teacher.classes:
            model.head = Head(model.width, [Layer(teacher.width, norm="none", relu=False)])
        elif model.classes != teacher.classes:
            model.set_classes(teacher.classes)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        augment = self.settings.augment
        sides = self.model.preprocessing.size, self.teacher.preprocessing.size
        dice = dice.repeat(augment.views)
        aspect = batch["aspect"].repeat(augment.views)
        crop = augment.move(unit_range(batch["images"]), aspect, dice, augment.area, max(sides))
        return [augment.distort(resize(crop, sides[0]), dice), resize(crop, sides[1])]

    def encode(self, views: list[Tensor]) -> Tensor:
        """Return (2 * views, batch, classes or the teacher's width): the student's outputs, then the teacher's."""
        with torch.no_grad():
            target = self.teacher.logits(views[1]) if self.teacher.classes else self.teacher(views[1])
        return torch.cat([self.model.logits(views[0]), target]).unflatten(0, (2 * self.settings.augment.views, -1))

    def loss(self, outputs: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        student, teacher = outputs.chunk(2)
        if not self.teacher.classes:
            return feature_match(student.flatten(0, 1), teacher.flatten(0, 1).detach())
        soft = soft_labels(student.flatten(0, 1), teacher.flatten(0, 1).detach(), self.settings.temperature)
        if "labels" not in batch:
            return soft
        return torch.lerp(soft, self.label_loss(student, batch), self.settings.label_weight)

    def kept_in_eval(self) -> list[nn.Module]:
        return [*super().kept_in_eval(), self.teacher]
