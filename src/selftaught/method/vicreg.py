"""VICReg: views should agree (invariance), and dimensions should vary (variance) on their own (covariance)."""

import math
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.siamese import vicreg
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.optim import Optim
from selftaught.method.projected import Projected, ProjectedSettings
from selftaught.nets.heads import Layer
from selftaught.settings import within


@dataclass(frozen=True)
class VICRegSettings(ProjectedSettings):
    invariance: float = 25.0
    variance: float = 25.0
    covariance: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        within(self, 0, math.inf, "invariance", "variance", "covariance")


class VICReg(Projected):
    name = "vicreg"
    summary = "VICReg: equal views, kept from collapse by penalties on variance and covariance."
    paper = "https://arxiv.org/abs/2105.04906"
    settings: VICRegSettings

    @classmethod
    def defaults(cls, job: Job) -> VICRegSettings:
        batch, width = scaling.batch_for(job, 2048), scaling.head_width(job, 8192)
        return VICRegSettings(
            augment=scaling.byol_views(job),
            optim=Optim("lars", scaling.rate_for(batch, 4.0 if job.small else 0.6, 512), weight_decay=1e-6, warmup=0.1),
            batch_size=batch,
            hidden_width=width,
            output_width=width,
        )

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width)] * 2 + [Layer(self.settings.output_width, norm="none", relu=False)]

    def encode(self, views: list[Tensor]) -> Tensor:
        return self.apart(self.model, views)

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        weights = self.settings.invariance, self.settings.variance, self.settings.covariance
        return torch.stack([vicreg(a, b, *weights) for a, b in combinations(z, 2)]).mean()
