"""InstDisc: every image is its own class, whose weights are its row in a memory bank."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.dictionary import info_nce, log_partition, noise_contrastive
from selftaught.losses.vectors import unit
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between, Share
from selftaught.method.projected import Banked, ContrastiveSettings
from selftaught.nets.heads import Layer


@dataclass(frozen=True)
class InstDiscSettings(ContrastiveSettings):
    """These settings choose InstDisc's loss and how its memory bank moves."""

    loss: Literal["nce", "softmax"] = "nce"  # against sampled rows, or against the whole bank
    negatives: Annotated[int, Between(1, 2**20)] = 4096  # rows sampled for NCE
    bank_momentum: Share = 0.5
    fewest_views = 1


class InstDisc(Banked):
    """InstDisc matches one view of each image to that image's row in a memory bank."""

    name = "instdisc"
    summary = "InstDisc: one view must find its image's row in a memory bank, by NCE or the full softmax."
    paper = "https://arxiv.org/abs/1805.01978"
    epochs = 200
    settings: InstDiscSettings

    @classmethod
    def defaults(cls, job: Job) -> InstDiscSettings:
        return InstDiscSettings(
            augment=replace(scaling.INSTDISC_VIEWS, views=1),
            optim=scaling.stepped_sgd(0.01 if job.small else 0.03, 5e-4 if job.small else 1e-4),
            batch_size=scaling.batch_for(job, 256),
            temperature=0.1 if job.small else 0.07,
            negatives=min(4096, job.images),
        )

    def layers(self) -> list[Layer]:
        """The head ends in batch norm. Without it all projections start alike, and only flee the bank's mean."""
        return [Layer(self.settings.output_width, norm="plain", relu=False)]

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        rows = self.bank.rows  # (images, width)
        temperature = self.settings.temperature
        queries = z.flatten(0, 1)  # (views * batch, width)
        index = batch["index"].repeat(len(z))
        if self.settings.loss == "softmax":
            return info_nce(queries, rows[index], index, rows, torch.arange(len(rows), device=z.device), temperature)
        noise, _ = self.bank.sample(self.settings.negatives, batch["seeds"])
        log_z = log_partition(queries, noise, len(rows), temperature)
        return noise_contrastive(queries, rows[index], noise, len(rows), log_z, temperature)

    def commit(self, z: Tensor, batch: Batch, progress: Tensor) -> None:
        self.bank.update(batch["index"], unit(z).mean(0), self.settings.bank_momentum)

    def chance(self) -> float:
        if self.settings.loss == "softmax":
            return math.log(len(self.bank.rows))
        return 1 + math.log(self.settings.negatives)
