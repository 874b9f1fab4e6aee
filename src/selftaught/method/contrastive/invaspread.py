"""InvaSpread: one encoder, and no bank. Views of an image must agree, and the batch's images spread out."""

import math
from functools import partial

from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.contrastive import contrast, invariant_spread
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.projected import ContrastiveSettings, Projected, partner_accuracy
from selftaught.nets.heads import Layer


class InvaSpread(Projected):
    """InvaSpread contrasts the views within a batch, with one encoder and a linear head."""

    name = "invaspread"
    summary = "InvaSpread: a view must be taken for its partner, and for none of the batch's other images."
    paper = "https://arxiv.org/abs/1904.03436"
    epochs = 200
    settings: ContrastiveSettings

    @classmethod
    def defaults(cls, job: Job) -> ContrastiveSettings:
        return ContrastiveSettings(
            augment=scaling.INSTDISC_VIEWS,
            optim=scaling.stepped_sgd(0.03, 5e-4),
            batch_size=scaling.batch_for(job, 128),
            temperature=0.1,
        )

    def layers(self) -> list[Layer]:
        return [Layer(self.settings.output_width, norm="none", relu=False)]

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        return contrast(z, partial(invariant_spread, temperature=self.settings.temperature))

    def measures(self, z: Tensor, batch: Batch) -> dict[str, Tensor]:
        return partner_accuracy(z)

    def chance(self) -> float:
        views = self.settings.all_views
        others = views * self.settings.batch_size - 1
        return math.log(others) - (others - views + 1) * math.log(1 - 1 / others)
