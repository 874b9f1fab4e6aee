"""The default method: many small views of each image, each pulled towards the sum of the others, under Muon.

A view at half the working size costs a quarter as much, and the sum of several is a steadier target than one partner.
From random weights, the features get that loss too, beside their projections, which teaches them sooner.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.contrastive import multiview_nce
from selftaught.method.base import Job
from selftaught.method.limits import Share
from selftaught.method.projected import ContrastiveSettings, Projected
from selftaught.method.scaling import muon, power_of_two
from selftaught.nets.heads import Layer
from selftaught.views import Views

FEATURE_TEMPERATURE = 0.1  # features are rarely negative, so their cosines differ less


@dataclass(frozen=True)
class MultiviewSettings(ContrastiveSettings):
    """These settings divide the loss between the projections and the backbone's features."""

    feature_share: Share = 0.0  # of the loss, taken on the backbone's features


class Multiview(Projected):
    """Multiview contrasts each small view with the sum of its image's other views."""

    name = "multiview"
    summary = "Many small views, each matched to the sum of the others. The default, and the quickest to learn."
    public_start = True
    epochs = 40
    settings: MultiviewSettings

    @classmethod
    def defaults(cls, job: Job) -> MultiviewSettings:
        small = job.backbone == "tiny"
        colour = Views(jitter=0.8, brightness=0.5, contrast=0.5, saturation=0.5, hue=0.12, grey=0.2)
        alone = 64 if job.size > 64 and job.images < 20_000 else 128
        batch = power_of_two(job.images / 300, alone, alone * job.processes)  # while an epoch keeps about 300 steps
        return MultiviewSettings(
            augment=replace(colour, views=4, view_scale=0.5, area=(0.1, 0.6)),
            optim=muon(job),
            batch_size=job.batch(batch),
            temperature=0.25,
            hidden_width=512 if small else 2048,
            output_width=128 if small else 256,
            feature_share=0.5 if job.start == "random" and job.domain != "upright" else 0.0,  # it harms digits
        )

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width), Layer(self.settings.output_width, norm="plain", relu=False)]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        h = torch.cat([self.model(x) for x in views])  # features: (views * batch, width)
        z = self.model.head(h)
        return tuple(x.unflatten(0, (self.settings.all_views, -1)) for x in (h, z))

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> Tensor:
        h, z = outputs
        share = self.settings.feature_share
        loss = multiview_nce(z, self.settings.temperature)
        return torch.lerp(loss, multiview_nce(h, FEATURE_TEMPERATURE), share) if share else loss

    def chance(self) -> float:
        return math.log(self.settings.batch_size)
