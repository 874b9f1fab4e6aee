"""SimCLR: two views of an image must find each other among all the views of the batch."""

import math

from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.losses import nt_xent
from selftaught.method.base import Job
from selftaught.method.contrastive import Contrastive, ContrastiveSettings
from selftaught.method.optim import Optim
from selftaught.model import Model
from selftaught.views import Views


class SimCLR(Contrastive):
    name = "simclr"
    summary = "SimCLR v1: two strongly distorted views, a projection head and the NT-Xent loss, under LARS."
    paper = "https://arxiv.org/abs/2002.05709"

    @classmethod
    def defaults(cls, job: Job) -> ContrastiveSettings:
        """The paper's CIFAR-10 recipe for small images, and its ImageNet recipe for the rest."""
        small = job.size <= 64
        batch = job.batch(min(512, max(32, 2 ** int(math.log2(job.images / 16)))))  # 16 steps an epoch, or more
        s = 0.5 if small else 1.0  # colour strength
        return ContrastiveSettings(
            augment=Views(
                jitter=0.8,
                brightness=0.8 * s,
                contrast=0.8 * s,
                saturation=0.8 * s,
                hue=0.2 * s,
                grey=0.2,
                blur=0.0 if small else 0.5,
            ),
            optim=Optim(
                "lars",
                lr=batch / 256 if small else 0.075 * math.sqrt(batch),
                weight_decay=1e-4 if small else 1e-6,
                warmup=0.1,
            ),
            batch_size=batch,
            temperature=0.5 if small else 0.1,
            hidden_width=None,
            output_width=128,
        )

    def __init__(self, model: Model, settings: ContrastiveSettings) -> None:
        super().__init__(model, settings)
        for module in model.head.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        return nt_xent(z, self.settings.temperature)

    def chance(self) -> float:
        return math.log(self.settings.all_views * self.settings.batch_size - 1)
