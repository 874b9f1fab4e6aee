"""Barlow Twins: each dimension should correlate with itself in the other view, and with no other dimension."""

from dataclasses import dataclass

from torch import Tensor

from selftaught.losses.siamese import barlow_twins
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import NonNegative
from selftaught.method.optim import Optim
from selftaught.method.projected import Decorrelated, ProjectedSettings


@dataclass(frozen=True)
class BarlowTwinsSettings(ProjectedSettings):
    """These settings weigh the two terms of Barlow Twins' loss."""

    redundancy: NonNegative = 0.0051  # the weight of the correlations between dimensions


class BarlowTwins(Decorrelated):
    """Barlow Twins pushes the cross-correlation of two views' projections towards the identity."""

    name = "barlow-twins"
    summary = "Barlow Twins: make the cross-correlation of two views' projections the identity."
    paper = "https://arxiv.org/abs/2103.03230"
    settings: BarlowTwinsSettings

    @classmethod
    def defaults(cls, job: Job) -> BarlowTwinsSettings:
        batch = scaling.batch_for(job, 2048)
        width = scaling.head_width(job, 8192)
        lr = scaling.rate_for(batch, 8.0 if job.small else 1.6, 2048)
        return BarlowTwinsSettings(
            augment=scaling.byol_views(job),
            optim=Optim("lars", lr, weight_decay=1e-6 / width, warmup=0.05),
            batch_size=batch,
            hidden_width=width,
            output_width=width,
        )

    def pair_loss(self, a: Tensor, b: Tensor) -> Tensor:
        """The loss is divided by the width. The paper's sum would overflow fp16, and suit no optimiser but LARS."""
        return barlow_twins(a, b, self.settings.redundancy) / a.shape[1]

    def chance(self) -> float:
        """Unrelated dimensions still correlate a little, in a finite batch."""
        return 1 + (1 + self.settings.redundancy * self.settings.output_width) / self.settings.batch_size
