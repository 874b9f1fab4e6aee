"""DINO: a student matches its own moving average, whose outputs are centred and sharpened. You get the teacher."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.losses.siamese import across_views, soft_cross_entropy
from selftaught.losses.vectors import unit
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between, Share, Temperature
from selftaught.method.memory import follow, rising, thawed
from selftaught.method.optim import Optim
from selftaught.method.projected import ContrastiveSettings, Projected
from selftaught.model import Model
from selftaught.nets.backbones import is_plain_vit
from selftaught.nets.heads import Layer


@dataclass(frozen=True)
class DINOSettings(ContrastiveSettings):
    """These settings describe DINO's prototypes and teacher. `temperature` is the student's."""

    prototypes: Annotated[int, Between(2, 2**20)]
    teacher_momentum: Share
    teacher_temperature: Temperature = 0.04
    centre_momentum: Share = 0.9
    head_norm: bool = False


class DINO(Projected):
    """DINO trains a student to match its teacher's distribution over prototypes. `model` is the teacher."""

    name = "dino"
    summary = "DINO: self-distillation from a centred, sharpened momentum teacher, with multi-crop."
    paper = "https://arxiv.org/abs/2104.14294"
    settings: DINOSettings
    centre: Tensor

    @classmethod
    def defaults(cls, job: Job) -> DINOSettings:
        vit = is_plain_vit(job.backbone)
        usual = 64 if job.small else 1024
        batch = scaling.batch_for(job, usual)
        split = 0.4 if vit else 0.14  # the share of the image that divides local crops from main ones
        crops = replace(scaling.byol_views(job), area=(split, 1.0), local_views=8, local_area=(0.05, split))
        return DINOSettings(
            augment=scaling.byol_views(job) if job.small else crops,
            optim=Optim("adamw", scaling.rate_for(batch, 2e-3, usual), weight_decay=0.1, warmup=0.1, clip=3.0),
            batch_size=batch,
            hidden_width=min(2048, 2 * job.width),
            output_width=256,
            temperature=0.1,
            prototypes=scaling.power_of_two(job.images / (100 if job.small else 20), 256, 65536),
            teacher_momentum=max(0.98, scaling.teacher_momentum(job, batch, 0.996)),  # a quicker one collapses
            head_norm=not vit,
        )

    def __init__(self, model: Model, settings: DINOSettings) -> None:
        super().__init__(model, settings)
        self.student = copy.deepcopy(model)
        self.prototypes = nn.Linear(settings.output_width, settings.prototypes, bias=False)
        self.teacher_prototypes = copy.deepcopy(self.prototypes)
        self.left_out = [model, self.teacher_prototypes]
        self.register_buffer("centre", torch.zeros(settings.prototypes))

    def layers(self) -> list[Layer]:
        hidden = Layer(self.hidden_width, norm="learned" if self.settings.head_norm else "none", smooth=True)
        return [hidden, hidden, Layer(self.settings.output_width, norm="none", relu=False)]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        with torch.no_grad():
            targets = self.together(self.model, views[:1])
        return self.together(self.student, views), targets

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> Tensor:
        z, targets = map(unit, outputs)  # each (views, batch, width)
        prototypes = unit(thawed(self.prototypes.weight, progress))
        student = z @ prototypes.T / self.settings.temperature  # (views, batch, prototypes)
        teacher = (self.teacher_scores(targets) - self.centre) / self.settings.teacher_temperature
        return across_views(soft_cross_entropy, student, teacher.softmax(2))

    @torch.no_grad()
    def teacher_scores(self, z: Tensor) -> Tensor:
        """Return the dot products of projections with the teacher's unit prototypes."""
        return z @ unit(self.teacher_prototypes.weight).T

    def commit(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> None:
        self.centre.lerp_(self.teacher_scores(unit(outputs[1]).mean((0, 1))), 1 - self.settings.centre_momentum)
        for teacher, student in ((self.model, self.student), (self.teacher_prototypes, self.prototypes)):
            follow(teacher, student, rising(self.settings.teacher_momentum, progress))

    def chance(self) -> float | None:
        return math.log(self.settings.prototypes)
