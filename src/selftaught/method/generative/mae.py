"""MAE: hide most of an image's patches, encode only the rest, and let a light decoder paint what is missing."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.pixels import squared_error, standardise
from selftaught.method import scaling
from selftaught.method.base import Job, Method
from selftaught.method.limits import Between
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import PretextSettings
from selftaught.model import Model
from selftaught.nets.backbones import MINI_VIT, default_vit, is_plain_vit
from selftaught.nets.transformers import PatchDecoder, encode_visible, fix_positions, from_patches, take, to_patches
from selftaught.views import Dice, Views


@dataclass(frozen=True)
class MAESettings(PretextSettings):
    """These settings describe MAE's mask, targets and decoder."""

    decoder_width: int
    decoder_depth: Annotated[int, Between(1, 64)]
    mask_ratio: Annotated[float, Between(0.01, 0.99)] = 0.75
    normalise_patches: bool = True  # predict each patch less its mean, over its deviation
    fixed_positions: bool = True  # sines and cosines in place of the learned position embeddings

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.decoder_width in range(32, 4097, 32), "decoder_width must be a multiple of 32, up to 4096.")


class MAE(Method):
    """A masked autoencoder encodes an image's visible patches with a ViT, and predicts the hidden ones' pixels."""

    name = "mae"
    summary = "Masked autoencoder: a vision transformer sees a quarter of the patches, and a decoder paints the rest."
    paper = "https://arxiv.org/abs/2111.06377"
    task = "its error on hidden patches is {error:.3f}, where a flat guess has {trivial_error:.3f}"
    epochs = 400
    settings: MAESettings

    @classmethod
    def default_backbone(cls, side: int) -> str:
        return default_vit(side)

    @classmethod
    def defaults(cls, job: Job) -> MAESettings:
        batch = scaling.batch_for(job, 4096)
        lr = scaling.rate_for(batch, 2.4e-3, 4096) * max(1, 768 / job.width)  # narrower layers take larger steps
        return MAESettings(
            augment=Views(views=1, area=(0.2, 1.0)),
            optim=Optim("adamw", lr, weight_decay=0.05, beta2=0.95, backbone_rate=0.1 if job.needs_low_lr else 1.0),
            batch_size=batch,
            decoder_width=min(512, 32 * math.ceil(job.width / 64)),
            decoder_depth=min(8, math.ceil(job.width / 96)),
            fixed_positions=job.start == "random",
        )

    def __init__(self, model: Model, settings: MAESettings) -> None:
        super().__init__(model, settings)
        name = model.architecture.name
        require(is_plain_vit(name), f"mae needs a plain vision transformer, such as {MINI_VIT}. Leave --backbone out.")
        vit: Any = model.backbone
        self.patch: int = vit.patch_embed.patch_size[0]
        self.grid = self.sides[0] // self.patch
        outputs = model.architecture.channels * self.patch**2
        require(self.grid > 1, f"mae needs several patches of {self.patch} px. Raise --size.")
        self.left_out = [fix_positions(vit)] if settings.fixed_positions else []
        self.decoder = PatchDecoder(model.width, settings.decoder_width, settings.decoder_depth, self.grid, outputs)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return the crop, and the indices of its visible and its hidden patches."""
        (x,) = super().views(batch, dice)
        patches = self.grid**2
        order = dice.repeat(self.settings.augment.views).uniform(patches).argsort(dim=1, stable=True)
        shown = min(patches - 1, max(1, round(patches * (1 - self.settings.mask_ratio))))
        return [x, order[:, :shown], order[:, shown:]]

    def cost(self) -> float:
        # The encoder sees only the visible patches. The decoder sees all, and a layer costs what its weights do.
        decoder = sum(weight.numel() for weight in self.decoder.parameters()) / self.model.backbone_parameters()
        return super().cost() * (1 - self.settings.mask_ratio + decoder)

    def paint(self, x: Tensor, visible: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden patches as predicted, and as they are, each (N, hidden, values)."""
        x = self.model.prepare(x)
        encoded = encode_visible(self.model.backbone, x, visible)
        return self.decoder(encoded, visible, hidden), take(to_patches(x, self.patch), hidden)

    def errors(self, predicted: Tensor, truth: Tensor) -> Tensor:
        """Return each image's mean squared error on its hidden patches."""
        return squared_error(predicted, standardise(truth) if self.settings.normalise_patches else truth)

    def encode(self, views: list[Tensor]) -> Tensor:
        return self.errors(*self.paint(*views)).view(self.settings.augment.views, -1)

    def loss(self, errors: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        return errors.mean()

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        predicted, truth = self.paint(*views)
        return {"error": self.errors(predicted, truth).mean(), "trivial_error": self.errors(0 * truth, truth).mean()}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        x, _, hidden = views
        predicted, truth = self.paint(*views)
        if self.settings.normalise_patches:  # each patch gets its true mean and deviation back
            predicted = predicted * truth.std(2, keepdim=True) + truth.mean(2, keepdim=True)

        def filled(values: Tensor) -> Tensor:
            patches = to_patches(self.model.prepare(x), self.patch)
            patches = patches.scatter(1, hidden[:, :, None].expand_as(values), values)
            return from_patches(patches, self.patch) * self.model.std + self.model.mean

        caption = "painted, on true means" if self.settings.normalise_patches else "painted"
        return {"crop": x, "visible": filled(torch.zeros_like(truth)), caption: filled(predicted)}
