"""VICReg: views should agree (invariance), and dimensions should vary (variance) on their own (covariance)."""

from dataclasses import dataclass

from torch import Tensor

from selftaught.losses.siamese import vicreg
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import NonNegative
from selftaught.method.optim import Optim
from selftaught.method.projected import Decorrelated, ProjectedSettings


@dataclass(frozen=True)
class VICRegSettings(ProjectedSettings):
    """These settings weigh the three terms of VICReg's loss."""

    invariance: NonNegative = 25.0
    variance: NonNegative = 25.0
    covariance: NonNegative = 1.0


class VICReg(Decorrelated):
    """VICReg pulls two views' projections together, and keeps their dimensions varied and uncorrelated."""

    name = "vicreg"
    summary = "VICReg: equal views, kept from collapse by penalties on variance and covariance."
    paper = "https://arxiv.org/abs/2105.04906"
    settings: VICRegSettings

    @classmethod
    def defaults(cls, job: Job) -> VICRegSettings:
        batch = scaling.batch_for(job, 2048)
        width = scaling.head_width(job, 8192)
        return VICRegSettings(
            augment=scaling.byol_views(job),
            optim=Optim("lars", scaling.rate_for(batch, 4.0 if job.small else 0.6, 512), weight_decay=1e-6, warmup=0.1),
            batch_size=batch,
            hidden_width=width,
            output_width=width,
        )

    def pair_loss(self, a: Tensor, b: Tensor) -> Tensor:
        return vicreg(a, b, self.settings.invariance, self.settings.variance, self.settings.covariance)
