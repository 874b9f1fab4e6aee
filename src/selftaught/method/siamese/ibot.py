"""iBOT: DINO, whose student must also give the teacher's answer for patches that it cannot see. You get the teacher."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.losses.siamese import across_views, masked_cross_entropy, soft_cross_entropy
from selftaught.losses.vectors import unit
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between, NonNegative, Temperature
from selftaught.method.memory import thawed
from selftaught.method.siamese.dino import DINO, DINOSettings
from selftaught.model import Model
from selftaught.nets.backbones import default_vit
from selftaught.nets.transformers import encode_masked, patch_grid, take, token_width
from selftaught.views import Dice
from selftaught.views.blocks import block_distances, least

WARMING = 0.3  # the share of the run over which the teacher's temperature rises


@dataclass(frozen=True)
class IBOTSettings(DINOSettings):
    """These settings add the masks, and the temperature that the teacher warms to."""

    mask_ratio: Annotated[tuple[float, float], Between(0.01, 0.99)] = (0.1, 0.5)  # each mask's share is drawn from this
    patch_weight: NonNegative = 1.0
    warm_temperature: Temperature = 0.07


class IBOT(DINO):
    """iBOT adds to DINO's loss the same loss on the hidden patches of each image's first view, with the same head."""

    name = "ibot"
    summary = "iBOT: DINO for a vision transformer, which also predicts the teacher's view of masked patches."
    paper = "https://arxiv.org/abs/2111.07832"
    last_blocks = 2
    settings: IBOTSettings
    patch_centre: Tensor

    @classmethod
    def default_backbone(cls, side: int) -> str:
        return default_vit(side)

    @classmethod
    def defaults(cls, job: Job) -> IBOTSettings:
        dino = DINO.defaults(job)
        shared = replace(dino, prototypes=min(8192, dino.prototypes), head_norm=False)
        if job.small:  # the paper's head gives all images nearly the same scores, for much of a short run
            shared = replace(shared, optim=scaling.muon_for_vit(job), head_norm=True, output_width=64)
        return IBOTSettings(**vars(shared), warm_temperature=0.04 if job.small else 0.07)

    def __init__(self, model: Model, settings: IBOTSettings) -> None:
        self.grid = patch_grid(model.architecture.name, model.side_at(settings.augment.view_scale), self.name)
        super().__init__(model, settings)
        learns = bool(settings.lora_rank or not settings.last_blocks)  # its gradient would cross all frozen blocks
        self.mask_token = nn.Parameter(torch.zeros(token_width(model.backbone)), requires_grad=learns)
        self.register_buffer("patch_centre", torch.zeros(settings.prototypes))

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return the crops, as many places (B, n) as a mask can have, and which of them each mask does hide."""
        crops = super().views(batch, dice)
        low, high = (ratio * self.grid**2 for ratio in sorted(self.settings.mask_ratio))
        places = least(block_distances(dice, self.grid, 3, area=0.1, aspect=(0.3, 3.3)).amin(1), math.ceil(high))
        hidden = torch.arange(places.shape[1], device=places.device) < dice.uniform(1, low=low, high=high)
        return [*crops, places, hidden]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        """Return both networks' projections of views and of patches, the masks, and the student's main features."""
        main, *local, places, hidden = views
        count = len(places)
        mask = hidden.new_zeros(count, self.grid**2).scatter(1, places, hidden)
        mask = F.pad(mask, (0, 0, 0, len(main) - count))  # the other views are seen whole

        def project(net: Model, mask: Tensor | None, local: list[Tensor]) -> list[Tensor]:
            features, patches = encode_masked(net.backbone, net.prepare(main), mask, self.mask_token)
            z = net.head(torch.cat([features, *map(net, local)]))
            patch_z = net.head(take(patches[:count], places).transpose(0, 1).flatten(0, 1))
            return [rows.unflatten(0, (-1, count)) for rows in (z, patch_z, features)]

        with torch.no_grad():
            targets, patch_targets, _ = project(self.model, None, [])
        z, patch_z, features = project(self.student, mask, local)
        return z, targets, patch_z, patch_targets, hidden.T.float(), features

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> Tensor:
        z, targets, patch_z, patch_targets, hidden, _ = outputs  # each (views or places, batch, ...)
        settings = self.settings
        prototypes = unit(thawed(self.prototypes.weight, progress)) / settings.temperature
        warmed = (progress / WARMING).clamp(max=1)
        temperature = settings.teacher_temperature + warmed * (settings.warm_temperature - settings.teacher_temperature)

        codes = self.assign(targets, self.centre, torch.ones_like(targets[..., 0]), temperature)
        patch_codes = self.assign(patch_targets, self.patch_centre, hidden, temperature)
        whole = across_views(soft_cross_entropy, unit(z) @ prototypes.T, codes)
        patches = masked_cross_entropy(unit(patch_z) @ prototypes.T, patch_codes, hidden)
        return whole + settings.patch_weight * patches / settings.augment.views  # views without a mask count as zero

    def assign(self, z: Tensor, centre: Tensor, present: Tensor, temperature: Tensor) -> Tensor:
        """Return the teacher's distribution over the prototypes for each projection, of which the `present` count."""
        return ((self.teacher_scores(unit(z)) - centre) / temperature).softmax(2)

    def commit(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> None:
        *_, patch_targets, hidden, _ = outputs
        mean = (unit(patch_targets) * hidden[..., None]).sum((0, 1)) / hidden.sum()
        self.patch_centre.lerp_(self.teacher_scores(mean), 1 - self.settings.centre_momentum)
        super().commit(outputs, batch, progress)

    def chance(self) -> float | None:
        return math.log(self.settings.prototypes) * (1 + self.settings.patch_weight / self.settings.augment.views)
