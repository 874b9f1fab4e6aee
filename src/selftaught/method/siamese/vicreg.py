"""VICReg: views should agree (invariance), and dimensions should vary (variance) on their own (covariance)."""

import math
from dataclasses import dataclass

from torch import Tensor

from selftaught.losses.siamese import vicreg
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.optim import Optim
from selftaught.method.projected import Decorrelated, ProjectedSettings
from selftaught.settings import within


@dataclass(frozen=True)
class VICRegSettings(ProjectedSettings):
    invariance: float = 25.0
    variance: float = 25.0
    covariance: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        within(self, 0, math.inf, "invariance", "variance", "covariance")


class VICReg(Decorrelated):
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

    def pair_loss(self, a: Tensor, b: Tensor) -> Tensor:
        return vicreg(a, b, self.settings.invariance, self.settings.variance, self.settings.covariance)
