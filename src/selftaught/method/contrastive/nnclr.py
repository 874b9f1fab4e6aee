"""NNCLR: a view's nearest neighbour among earlier projections stands in for it, and must find the other view."""

import math
from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.dictionary import info_nce
from selftaught.losses.siamese import across_views
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between
from selftaught.method.memory import Queue
from selftaught.method.optim import Optim
from selftaught.method.projected import ContrastiveSettings, Projected
from selftaught.model import Model
from selftaught.nets.heads import Layer, predictor


@dataclass(frozen=True)
class NNCLRSettings(ContrastiveSettings):
    """These settings add the number of earlier projections among which neighbours are sought."""

    queue: Annotated[int, Between(1, 2**20)]


class NNCLR(Projected):
    """NNCLR contrasts each view's nearest neighbour in a queue with the batch's predictions from another view."""

    name = "nnclr"
    summary = "NNCLR: contrastive learning whose positives are nearest neighbours from a queue."
    paper = "https://arxiv.org/abs/2104.14548"
    last_blocks = 2
    settings: NNCLRSettings

    @classmethod
    def defaults(cls, job: Job) -> NNCLRSettings:
        batch = scaling.batch_for(job, 4096)
        return NNCLRSettings(
            augment=scaling.byol_views(job),
            optim=Optim("lars", scaling.rate_for(batch, 4.8, 4096), weight_decay=1e-6, warmup=0.1),
            batch_size=batch,
            hidden_width=min(2048, 2 * job.width),
            output_width=256,
            temperature=0.1,
            queue=scaling.queue_size(job, 65536),
        )

    def __init__(self, model: Model, settings: NNCLRSettings) -> None:
        super().__init__(model, settings)
        self.predictor = predictor(settings.output_width, 2 * self.hidden_width)
        self.queue = Queue(settings.queue, settings.output_width)

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width)] * 2 + [Layer(self.settings.output_width, relu=False)]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, Tensor]:
        z = self.apart(self.model, views)  # (views, batch, width)
        return self.predictor(z), z[: self.settings.augment.views].detach()

    def loss(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> Tensor:
        predictions, z = outputs
        index = batch["index"]

        def find(predictions: Tensor, neighbours: Tensor) -> Tensor:
            return info_nce(neighbours, predictions, index, predictions, index, self.settings.temperature)

        return across_views(find, predictions, self.queue.nearest(z))

    def commit(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> None:
        self.queue.push(outputs[1][0], batch["index"])

    def chance(self) -> float:
        return math.log(self.settings.batch_size)
