"""InstDisc: every image is its own class, whose weights are its row in a memory bank."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.dictionary import info_nce, log_partition, noise_contrastive
from selftaught.losses.vectors import unit
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.memory import Bank
from selftaught.method.optim import Optim
from selftaught.method.projected import ContrastiveSettings, Projected
from selftaught.nets.heads import Layer
from selftaught.settings import within


@dataclass(frozen=True)
class InstDiscSettings(ContrastiveSettings):
    loss: Literal["nce", "softmax"] = "nce"  # against sampled rows, or against the whole bank
    negatives: int = 4096  # rows sampled for NCE
    bank_momentum: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        within(self, 1, 2**20, "negatives")
        within(self, 0, 1, "bank_momentum")

    def fewest_views(self) -> int:
        return 1


class InstDisc(Projected):
    name = "instdisc"
    summary = "InstDisc: one view must find its image's row in a memory bank, by NCE or the full softmax."
    paper = "https://arxiv.org/abs/1805.01978"
    epochs = 200
    settings: InstDiscSettings
    log_z: Tensor

    @classmethod
    def defaults(cls, job: Job) -> InstDiscSettings:
        return InstDiscSettings(
            augment=replace(scaling.INSTDISC_VIEWS, views=1),
            optim=Optim("sgd", 0.03, 5e-4 if job.small else 1e-4, warmup=0.0, schedule="step", decay_all=True),
            batch_size=scaling.batch_for(job, 256),
            hidden_width=None,
            output_width=128,
            temperature=0.1 if job.small else 0.07,
            negatives=min(4096, job.images),
        )

    def layers(self) -> list[Layer]:
        return [
            Layer(
                self.settings.output_width,
                norm=__import__("os").environ.get("HN")
                or ("plain" if self.settings.hidden_width in (1, 3) else "none"),
                relu=False,
            )
        ]

    def allocate(self, images: int) -> None:
        self.bank = Bank(images, self.settings.output_width)
        self.register_buffer("log_z", torch.zeros(()))

    def reviews(self, epoch: int) -> bool:
        return epoch == 0

    def review(self, features: Tensor, rng: np.random.Generator) -> None:
        """A bank of random rows would teach noise for a whole epoch, which is much of a short run."""
        self.bank.update(torch.arange(len(features), device=features.device), self.model.head(features), 0)

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        rows, temperature = self.bank.rows, self.settings.temperature
        queries, index = z.flatten(0, 1), batch["index"].repeat(len(z))
        if self.settings.loss == "softmax":
            return info_nce(queries, rows[index], index, rows, torch.arange(len(rows), device=z.device), temperature)
        noise, _ = self.bank.sample(self.settings.negatives, batch["seeds"])
        return noise_contrastive(queries, rows[index], noise, len(rows), self.partition(z, batch), temperature)

    def partition(self, z: Tensor, batch: Batch) -> Tensor:
        """log Z, estimated on the first batch and then held."""
        noise, _ = self.bank.sample(self.settings.negatives, batch["seeds"])
        estimate = log_partition(z[0], noise, len(self.bank.rows), self.settings.temperature)
        return torch.where((self.log_z == 0) | (self.settings.hidden_width in (2, 3)), estimate, self.log_z)

    def commit(self, z: Tensor, batch: Batch, progress: Tensor) -> None:
        self.log_z.copy_(self.partition(z, batch))
        self.bank.update(batch["index"], unit(z).mean(0), self.settings.bank_momentum)

    def chance(self) -> float:
        return (
            math.log(len(self.bank.rows)) if self.settings.loss == "softmax" else 1 + math.log(self.settings.negatives)
        )
