"""SwAV: assign each main view to prototypes, using all of them equally, and predict that from the other views."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.losses.siamese import across_views, sinkhorn, soft_cross_entropy
from selftaught.losses.vectors import unit
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between, Share, Temperature
from selftaught.method.memory import Queue, thawed
from selftaught.method.optim import Optim
from selftaught.method.projected import ContrastiveSettings, Projected
from selftaught.model import Model
from selftaught.nets.heads import Layer, predictor


@dataclass(frozen=True)
class SwAVSettings(ContrastiveSettings):
    """These settings describe SwAV's prototypes, and how views are assigned to them."""

    prototypes: Annotated[int, Between(2, 2**20)]
    queue: Annotated[int, Between(0, 2**20)]  # earlier projections that share the prototypes out with a small batch
    queue_start: Share = 0.075  # share of the run; before it, the projections change too fast
    epsilon: Temperature = 0.05  # lower gives sharper assignments
    predictor: bool = False
    stop_gradient: bool = True  # or else the gradient passes through Sinkhorn too


class SwAV(Projected):
    """SwAV clusters the views of a batch online, and predicts each view's cluster from the others."""

    name = "swav"
    summary = "SwAV: swapped prediction of cluster assignments, with Sinkhorn, multi-crop and a queue."
    paper = "https://arxiv.org/abs/2006.09882"
    settings: SwAVSettings

    @classmethod
    def defaults(cls, job: Job) -> SwAVSettings:
        batch = scaling.batch_for(job, 4096)
        lr = scaling.rate_for(batch, 8.5 if job.small else 4.8, 4096)
        prototypes = min(3000, max(32, job.images // (800 if job.small else 400)))
        return SwAVSettings(
            augment=replace(scaling.simclr_views(job), area=(0.14, 1.0), local_views=0 if job.small else 6),
            optim=Optim("lars", lr, weight_decay=1e-6, warmup=0.1),
            batch_size=batch,
            temperature=0.1,
            prototypes=prototypes,
            epsilon=0.03 if job.small else 0.05,
            queue=max(0, min(job.images, prototypes * 4 // 3) - batch),
        )

    def __init__(self, model: Model, settings: SwAVSettings) -> None:
        super().__init__(model, settings)
        width = settings.output_width
        self.prototypes = nn.Parameter(unit(torch.randn(settings.prototypes, width)))
        self.predictor = predictor(width, self.hidden_width) if settings.predictor else nn.Identity()
        self.queues = [Queue(settings.queue, width) for _ in range(settings.augment.views)]
        self.saved = nn.ModuleList(self.queues)  # registers their buffers

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width), Layer(self.settings.output_width, norm="none", relu=False)]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, Tensor]:
        z = self.together(self.model, views)
        return self.predictor(z), z[: self.settings.augment.views]

    def loss(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> Tensor:
        settings = self.settings
        prototypes = thawed(self.prototypes, progress)

        def assign(z: Tensor, queue: Queue) -> Tensor:
            in_use = (queue.owners >= 0) & (progress >= settings.queue_start)
            present = torch.cat([in_use.new_ones(len(z)), in_use])
            scores = torch.cat([unit(z), queue.keys]) @ prototypes.T  # (batch + queue, prototypes)
            return sinkhorn(scores, settings.epsilon, present)[: len(z)]

        with torch.set_grad_enabled(torch.is_grad_enabled() and not settings.stop_gradient):
            codes = list(map(assign, outputs[1], self.queues))
        logits = unit(outputs[0]) @ prototypes.T / settings.temperature  # (views, batch, prototypes)
        return across_views(soft_cross_entropy, logits, codes)

    def commit(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> None:
        self.prototypes.copy_(unit(self.prototypes))
        for z, queue in zip(outputs[1], self.queues, strict=True):
            queue.push(z, batch["index"])

    def chance(self) -> float:
        return math.log(self.settings.prototypes)
