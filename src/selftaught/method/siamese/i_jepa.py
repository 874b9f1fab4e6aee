"""I-JEPA: from some of an image's patches, predict a teacher's features of blocks of others. You get the teacher."""

import copy
import math
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.vectors import widen
from selftaught.method import scaling
from selftaught.method.base import Job, Method
from selftaught.method.limits import Between, Share
from selftaught.method.memory import follow
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import PretextSettings
from selftaught.method.projected import JointSettings
from selftaught.model import Model
from selftaught.nets.backbones import default_vit, is_plain_vit
from selftaught.nets.transformers import (
    PatchDecoder,
    encode_masked,
    encode_visible,
    fix_positions,
    patch_grid,
    take,
    token_width,
)
from selftaught.views import Dice, Views
from selftaught.views.blocks import block_distances, least


@dataclass(frozen=True)
class IJEPASettings(PretextSettings, JointSettings):
    """These settings describe I-JEPA's blocks, its predictor and its teacher."""

    predictor_width: int
    predictor_depth: Annotated[int, Between(1, 64)]
    teacher_momentum: Share
    targets: Annotated[int, Between(1, 16)] = 4  # blocks to predict
    target_area: Annotated[float, Between(0.01, 0.6)] = 0.175  # each one's share of the patches
    context_area: Annotated[float, Between(0.01, 0.99)] = 0.3  # the share that is seen, as far as the targets leave it
    fixed_positions: bool = True  # sines and cosines in place of the learned position embeddings

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.predictor_width in range(32, 4097, 32), "predictor_width must be a multiple of 32, up to 4096.")


class IJEPA(Method):
    """I-JEPA encodes a context block, and regresses its moving average's tokens in each target block."""

    name = "i-jepa"
    summary = "I-JEPA: a vision transformer predicts a momentum teacher's features of hidden blocks, from a plain crop."
    paper = "https://arxiv.org/abs/2301.08243"
    epochs = 300
    last_blocks = 2
    settings: IJEPASettings

    @classmethod
    def default_backbone(cls, side: int) -> str:
        return default_vit(side)

    @classmethod
    def defaults(cls, job: Job) -> IJEPASettings:
        batch = scaling.batch_for(job, 2048)
        lr = scaling.rate_for(batch, 1e-3, 2048) * max(1, 768 / job.width)  # narrower layers take larger steps
        return IJEPASettings(
            augment=Views(views=1, area=(0.3, 1.0), flip=0.0),
            optim=scaling.muon_for_vit(job) if job.small else Optim("adamw", lr, weight_decay=0.04, warmup=0.1),
            batch_size=batch,
            predictor_width=min(384, 32 * math.ceil(job.width / 64)),
            predictor_depth=min(12, math.ceil(job.width / 96)),
            teacher_momentum=max(0.98, scaling.teacher_momentum(job, batch, 0.996)),
            fixed_positions=job.start == "random" and is_plain_vit(job.backbone),
        )

    def __init__(self, model: Model, settings: IJEPASettings) -> None:
        super().__init__(model, settings)
        self.grid = patch_grid(model.architecture.name, self.sides[0], self.name)
        patches = self.grid**2
        self.hidden = max(1, int(settings.target_area * patches))  # in each target
        self.shown = min(math.ceil(settings.context_area * patches), patches - settings.targets * self.hidden)
        require(self.shown > 0, "The targets could hide every patch. Lower targets or target_area, or raise --size.")
        if settings.fixed_positions:
            require(not (settings.last_blocks or settings.lora_rank), "fixed_positions would change frozen weights.")
            fix_positions(model.backbone)
        self.student = copy.deepcopy(model)
        fixed = [self.student.backbone.get_parameter("pos_embed")] if settings.fixed_positions else []
        self.left_out = [model, *fixed]
        width = token_width(model.backbone)
        self.predictor = PatchDecoder(width, settings.predictor_width, settings.predictor_depth, self.grid, width)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return the crop, the places (N, shown) of its context, and those (N, targets, hidden) of its targets."""
        (x,) = super().views(batch, dice)
        settings, dice = self.settings, dice.repeat(self.settings.augment.views)
        blocks = block_distances(dice, self.grid, settings.targets, settings.target_area, aspect=(0.75, 1.5))
        targets = least(blocks, self.hidden)
        around = block_distances(dice, self.grid, 1, area=0.5, aspect=(1, 1))[:, 0]
        return [x, least(around.scatter(1, targets.flatten(1), torch.inf), self.shown), targets]

    def encode(self, views: list[Tensor]) -> Tensor:
        """Return each crop's loss. Every target is predicted on its own, from the same context."""
        x, context, targets = views
        x = self.model.prepare(x)
        with torch.no_grad():
            _, tokens = encode_masked(self.model.backbone, x)
            truth = take(F.layer_norm(widen(tokens), tokens.shape[2:]), targets.flatten(1))
        encoded = encode_visible(self.student.backbone, x, context)
        copies = (part.repeat_interleave(self.settings.targets, 0) for part in (encoded, context))
        predicted = self.predictor(*copies, targets.flatten(0, 1)).reshape(truth.shape)
        errors = F.smooth_l1_loss(widen(predicted), truth, reduction="none")
        return errors.mean((1, 2)).view(self.settings.augment.views, -1)

    def loss(self, errors: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        return errors.mean()

    def commit(self, errors: Tensor, batch: Batch, progress: Tensor) -> None:
        follow(self.model, self.student, 1 - (1 - self.settings.teacher_momentum) * (1 - progress))
