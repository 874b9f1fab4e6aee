"""The default method: many small views of each image, each pulled towards the sum of the others, under Muon.

A view at half the working size costs a quarter as much, and the sum of several is a steadier target than one partner.
"""

import math
from dataclasses import replace

from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.contrastive import multiview_nce
from selftaught.method.base import Job
from selftaught.method.projected import ContrastiveSettings, Projected
from selftaught.method.scaling import muon
from selftaught.nets.heads import Layer
from selftaught.views import Views


class Multiview(Projected):
    name = "multiview"
    summary = "Many small views, each matched to the sum of the others. The default, and the quickest to learn."
    public_start = True
    epochs = 40
    settings: ContrastiveSettings

    @classmethod
    def defaults(cls, job: Job) -> ContrastiveSettings:
        small = job.backbone == "tiny"
        colour = Views(jitter=0.8, brightness=0.5, contrast=0.5, saturation=0.5, hue=0.12, grey=0.2)
        return ContrastiveSettings(
            augment=replace(colour, views=4, view_scale=0.5, area=(0.1, 0.6)),
            optim=muon(job),
            batch_size=job.batch(64 if job.size > 64 and job.images < 20_000 else 128),
            temperature=0.25,
            hidden_width=512 if small else 2048,
            output_width=128 if small else 256,
        )

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width), Layer(self.settings.output_width, norm="plain", relu=False)]

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        return multiview_nce(z, self.settings.temperature)

    def chance(self) -> float:
        return math.log(self.settings.batch_size)
