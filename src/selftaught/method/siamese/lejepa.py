"""LeJEPA: views should agree, and their projections be Gaussian. There is no teacher, predictor or stop-gradient."""

from dataclasses import dataclass, replace

from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.spread import lejepa
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Share, Width
from selftaught.method.optim import Optim
from selftaught.method.projected import Projected, ProjectedSettings, output_rank
from selftaught.nets.backbones import is_vit
from selftaught.nets.heads import Layer
from selftaught.views import Dice


@dataclass(frozen=True)
class LeJEPASettings(ProjectedSettings):
    """These settings describe SIGReg, the test of the projections against a Gaussian."""

    sigreg_share: Share = 0.05  # of the loss; the rest is on the views' agreement
    directions: Width = 1024  # that the test looks along, drawn afresh each step


class LeJEPA(Projected):
    """LeJEPA pulls each view to the mean of its image's main views, and keeps the batch an isotropic Gaussian."""

    name = "lejepa"
    summary = "LeJEPA: equal views, kept from collapse by a test against a Gaussian along random directions."
    paper = "https://arxiv.org/abs/2511.08544"
    last_blocks = 2
    settings: LeJEPASettings

    @classmethod
    def defaults(cls, job: Job) -> LeJEPASettings:
        crops = replace(scaling.byol_views(job), area=(0.3, 1.0), local_views=6, local_area=(0.05, 0.3))
        return LeJEPASettings(
            augment=scaling.byol_views(job) if job.small else crops,
            optim=Optim("adamw", 2e-3 if job.small else 5e-4, weight_decay=0.05 if is_vit(job.backbone) else 5e-4),
            batch_size=scaling.batch_for(job, 512),
            hidden_width=min(2048, 2 * job.width),
            output_width=32 if job.small else 128,
            directions=256 if job.small else 1024,
        )

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width)] * 2 + [Layer(self.settings.output_width, norm="none", relu=False)]

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        settings = self.settings
        (directions,) = Dice(batch["seeds"][:1]).normal(settings.directions, settings.output_width)
        return lejepa(z, settings.augment.views, directions, settings.sigreg_share)

    def measures(self, z: Tensor, batch: Batch) -> dict[str, Tensor]:
        return output_rank(z[0])
