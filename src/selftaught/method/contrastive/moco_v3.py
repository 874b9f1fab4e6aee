"""MoCo v3: no queue, a prediction head, and for vision transformers a frozen patch projection."""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.losses.dictionary import info_nce
from selftaught.losses.siamese import across_views
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Share
from selftaught.method.memory import follow, frozen_copy, rising
from selftaught.method.optim import Optim
from selftaught.method.projected import ContrastiveSettings, Projected
from selftaught.model import Model
from selftaught.nets.backbones import is_plain_vit
from selftaught.nets.heads import Head, Layer
from selftaught.nets.transformers import fix_positions


@dataclass(frozen=True)
class MoCoV3Settings(ContrastiveSettings):
    """These settings give MoCo v3's momentum, and the parts of a transformer that stay fixed."""

    teacher_momentum: Share
    freeze_patches: bool = True  # a transformer's patch projection
    fixed_positions: bool = False  # sines and cosines in place of its learned position embeddings


class MoCoV3(Projected):
    """MoCo v3 contrasts predictions with a momentum encoder's keys of the same batch."""

    name = "moco-v3"
    summary = "MoCo v3: keys from the batch, a prediction head, and a frozen patch projection for ViTs."
    paper = "https://arxiv.org/abs/2104.02057"
    settings: MoCoV3Settings

    @classmethod
    def defaults(cls, job: Job) -> MoCoV3Settings:
        batch = scaling.batch_for(job, 4096)
        vit = is_plain_vit(job.backbone)
        lars = Optim("lars", scaling.rate_for(batch, 9.6, 4096), weight_decay=1e-6, warmup=0.1)
        adamw = Optim("adamw", scaling.rate_for(batch, 2.4e-3, 4096), weight_decay=0.1, warmup=0.13, decay_all=True)
        return MoCoV3Settings(
            augment=scaling.byol_views(job) if vit else replace(scaling.byol_views(job), area=(0.2, 1.0)),
            optim=adamw if vit else lars,
            batch_size=batch,
            hidden_width=scaling.head_width(job, 4096),
            output_width=256,
            temperature=0.2 if vit or job.small else 1.0,
            teacher_momentum=scaling.teacher_momentum(job, batch, 0.99),
            fixed_positions=vit and job.start == "random",
        )

    def __init__(self, model: Model, settings: MoCoV3Settings) -> None:
        super().__init__(model, settings)
        vit = is_plain_vit(model.architecture.name)
        self.left_out: list[nn.Module | nn.Parameter] = []
        if vit and settings.freeze_patches:
            self.left_out.append(model.backbone.get_submodule("patch_embed"))
        if vit and settings.fixed_positions:
            self.left_out.append(fix_positions(model.backbone))
        last = Layer(settings.output_width, norm="plain" if vit else "none", relu=False)
        self.predictor = Head(settings.output_width, [Layer(self.hidden_width), last])
        self.keys = frozen_copy(model)

    def layers(self) -> list[Layer]:
        hidden = [Layer(self.hidden_width)] * (2 if is_plain_vit(self.model.architecture.name) else 1)
        return [*hidden, Layer(self.settings.output_width, norm="plain", relu=False)]

    def watched(self) -> list[nn.Parameter]:
        """Watch the first layers that learn. A spike there comes a few steps before a dip in accuracy."""
        return [weight for weight in self.groups()[0].parameters if weight.ndim in (2, 4)][:2]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, Tensor]:
        queries = self.predictor(self.apart(self.model, views))  # (views, batch, width)
        keys = self.apart(self.keys, views[:1])  # of the main views only
        return queries, keys

    def loss(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> Tensor:
        index = batch["index"]
        temperature = self.settings.temperature
        mean = across_views(lambda query, key: info_nce(query, key, index, key, index, temperature), *outputs)
        return 4 * temperature * mean  # 2T for each of the two directions

    def commit(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> None:
        follow(self.keys, self.model, rising(self.settings.teacher_momentum, progress))

    def chance(self) -> float:
        return 4 * self.settings.temperature * math.log(self.settings.batch_size)
