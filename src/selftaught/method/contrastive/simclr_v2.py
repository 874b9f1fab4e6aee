"""SimCLR v2: a deeper head, and MoCo's memory. Its larger networks are the backbones `resnetD_Wx_sk`."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.dictionary import info_nce
from selftaught.losses.siamese import across_views
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.contrastive.simclr import SimCLR, SimCLRSettings
from selftaught.method.limits import Between, Share
from selftaught.method.memory import Queue, follow, frozen_copy
from selftaught.model import Model
from selftaught.nets.heads import Layer


@dataclass(frozen=True)
class SimCLRV2Settings(SimCLRSettings):
    """These settings add the head's depth and the memory to SimCLR's."""

    head_layers: Annotated[int, Between(2, 8)] = 3
    memory: Annotated[int, Between(0, 2**20)] = (
        0  # keys kept from earlier batches; 0 also does without the momentum encoder
    )
    teacher_momentum: Share = 0.999

    def __post_init__(self) -> None:
        super().__post_init__()
        plain = (self.loss, self.similarity) == ("nt-xent", "cosine")
        require(plain or not self.memory, "The memory goes with NT-Xent on cosines. Add --set memory=0.")


class SimCLRV2(SimCLR):
    """SimCLR v2 deepens the head, and takes further negatives from a queue of a momentum encoder's keys."""

    name = "simclr-v2"
    summary = "SimCLR v2: a three-layer head, and a memory of a momentum encoder's keys."
    paper = "https://arxiv.org/abs/2006.10029"
    settings: SimCLRV2Settings

    @classmethod
    def defaults(cls, job: Job) -> SimCLRV2Settings:
        v1 = super().defaults(job)
        lr = (0.2 if job.small else 0.1) * math.sqrt(v1.batch_size)
        optim = replace(v1.optim, lr=lr, weight_decay=1e-4, warmup=0.05)
        return SimCLRV2Settings(
            **vars(replace(v1, optim=optim, temperature=0.2 if job.small else 0.1)),
            memory=scaling.queue_size(job, 65536),
            teacher_momentum=scaling.teacher_momentum(job, v1.batch_size, 0.999),
        )

    def __init__(self, model: Model, settings: SimCLRV2Settings) -> None:
        super().__init__(model, settings)
        if settings.memory:
            self.keys = frozen_copy(model)
            self.queue = Queue(settings.memory, model.head.width)

    def layers(self) -> list[Layer]:
        v1 = super().layers()
        return v1[:-1] * (self.settings.head_layers - 1) + v1[-1:]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = super().encode(views)
        return (*outputs, self.together(self.keys, views[:1])) if self.settings.memory else outputs

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> Tensor:
        if not self.settings.memory:
            return super().loss(outputs, batch, progress)
        queries, _, keys = outputs  # each (views, batch, width)
        index = batch["index"]
        negatives = torch.cat([*keys, self.queue.keys])  # (views * batch + memory, width)
        owners = torch.cat([index.repeat(len(keys)), self.queue.owners])
        temperature = self.settings.temperature
        return across_views(lambda q, k: info_nce(q, k, index, negatives, owners, temperature), queries, keys)

    def commit(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> None:
        if self.settings.memory:
            follow(self.keys, self.model, self.settings.teacher_momentum)
            self.queue.push(outputs[2][0], batch["index"])

    def chance(self) -> float | None:
        others = self.settings.augment.views * (self.settings.batch_size - 1) + self.settings.memory
        return math.log(1 + others) if self.settings.memory else super().chance()
