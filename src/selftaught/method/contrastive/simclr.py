"""SimCLR: two views of an image must find each other among all the views of the batch."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.contrastive import Similarity, contrast, nt_logistic, nt_xent, semi_hard, triplet
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import NonNegative
from selftaught.method.optim import Optim
from selftaught.method.projected import ContrastiveSettings, Projected, partner_accuracy
from selftaught.model import Model
from selftaught.nets.heads import Layer, predictor


@dataclass(frozen=True)
class SimCLRSettings(ContrastiveSettings):
    """These settings choose among the losses, similarities and heads that SimCLR's paper compares."""

    loss: Literal["nt-xent", "nt-logistic", "triplet"] = "nt-xent"
    margin: NonNegative = 0.4  # of the triplet loss
    semi_hard: bool = False  # keep one negative for each view: the nearest beyond its partner
    similarity: Similarity = "cosine"
    head: Literal["none", "linear", "nonlinear"] = "nonlinear"
    predictor: bool = False  # this and the next are SimSiam's
    stop_gradient: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.loss != "nt-xent" or not self.semi_hard, "semi_hard needs loss=nt-logistic or loss=triplet.")


class SimCLR(Projected):
    """SimCLR contrasts each view with all the other views of the batch."""

    name = "simclr"
    summary = "SimCLR v1: two strongly distorted views, a projection head and the NT-Xent loss, under LARS."
    paper = "https://arxiv.org/abs/2002.05709"
    settings: SimCLRSettings

    @classmethod
    def defaults(cls, job: Job) -> SimCLRSettings:
        batch = scaling.batch_for(job, 4096)
        lr = (0.2 if job.small else 0.075) * math.sqrt(batch)
        return SimCLRSettings(
            augment=scaling.simclr_views(job),
            optim=Optim("lars", lr, weight_decay=1e-4 if job.small else 1e-6, warmup=0.1),
            batch_size=batch,
            temperature=0.5 if job.small else 0.1,
        )

    def __init__(self, model: Model, settings: SimCLRSettings) -> None:
        super().__init__(model, settings)
        for module in model.head.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
        self.predictor = predictor(model.head.width, self.hidden_width) if settings.predictor else nn.Identity()

    def layers(self) -> list[Layer]:
        both = [Layer(self.hidden_width), Layer(self.settings.output_width, norm="plain", relu=False)]
        return {"none": [], "linear": both[1:], "nonlinear": both}[self.settings.head]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        z = self.together(self.model, views)
        return self.predictor(z), z.detach() if self.settings.stop_gradient else z

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> Tensor:
        return contrast(outputs[0], self.rule, self.settings.similarity, targets=outputs[1])

    def rule(self, positive: Tensor, negative: Tensor) -> Tensor:
        """Return each view's loss, from its similarities to its partners and to other images' views."""
        settings = self.settings
        negative = semi_hard(positive, negative) if settings.semi_hard else negative
        if settings.loss == "triplet":
            return triplet(positive, negative, settings.margin)
        return (nt_xent if settings.loss == "nt-xent" else nt_logistic)(positive, negative, settings.temperature)

    def measures(self, outputs: tuple[Tensor, ...], batch: Batch) -> dict[str, Tensor]:
        return partner_accuracy(outputs[1], self.settings.similarity)

    def chance(self) -> float | None:
        others = self.settings.all_views * self.settings.batch_size - 1
        return math.log(others) if self.settings.loss == "nt-xent" else None
