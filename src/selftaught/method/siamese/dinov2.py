"""DINOv2: iBOT, with SwAV's Sinkhorn in place of the teacher's centre, and KoLeo to spread the features out."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.siamese import sinkhorn
from selftaught.losses.spread import koleo
from selftaught.losses.vectors import unit
from selftaught.method.base import Job
from selftaught.method.limits import NonNegative
from selftaught.method.siamese.dino import DINO
from selftaught.method.siamese.ibot import IBOT, IBOTSettings


@dataclass(frozen=True)
class DINOv2Settings(IBOTSettings):
    """These settings choose how the teacher is made to use all prototypes, and weigh KoLeo."""

    centring: Literal["sinkhorn", "mean"] = "sinkhorn"
    koleo: NonNegative = 0.1


class DINOv2(IBOT):
    """DINOv2 takes DINO's and iBOT's losses on balanced targets, and pushes each image away from its nearest."""

    name = "dinov2"
    summary = "DINOv2: iBOT with Sinkhorn centring and the KoLeo regulariser."
    paper = "https://arxiv.org/abs/2304.07193"
    settings: DINOv2Settings

    @classmethod
    def defaults(cls, job: Job) -> DINOv2Settings:
        ibot = IBOT.defaults(job)
        crops = ibot.augment if job.small else replace(ibot.augment, area=(0.32, 1.0), local_area=(0.05, 0.32))
        return DINOv2Settings(**vars(replace(ibot, augment=crops, prototypes=DINO.defaults(job).prototypes)))

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> Tensor:
        features = outputs[-1]  # the student's, before its head: (main views, batch, width)
        spread = torch.stack([koleo(view) for view in features]).sum()
        return super().loss(outputs, batch, progress) + self.settings.koleo * spread

    def assign(self, z: Tensor, centre: Tensor, present: Tensor, temperature: Tensor) -> Tensor:
        if self.settings.centring == "mean":
            return super().assign(z, centre, present, temperature)
        scores = self.teacher_scores(unit(z))  # (views or places, batch, prototypes)
        return sinkhorn(scores.flatten(0, 1), temperature, present.flatten() > 0).view_as(scores)

    def chance(self) -> None:
        """KoLeo has no bound, so there is no level of chance."""
