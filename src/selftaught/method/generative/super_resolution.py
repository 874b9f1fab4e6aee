"""SRGAN: enlarge a shrunken image. Pixel error alone gives a blur, so features must match too, and a critic agree."""

import copy
import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.pixels import psnr, squared_error, taken_for
from selftaught.method.base import Job
from selftaught.method.generative.critics import BackboneCritic, Critic
from selftaught.method.limits import Between, NonNegative, Share
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import Adversarial, AdversarialSettings, Outputs
from selftaught.model import Model
from selftaught.model.painters import Enlarger, scaled
from selftaught.model.registry import new_model
from selftaught.model.task_nets import Options
from selftaught.views import Dice, Views


@dataclass(frozen=True)
class SuperResolutionSettings(AdversarialSettings):
    """These settings give the enlargement, the backbone's role, and the weights of SRGAN's terms."""

    factor: Annotated[int, Between(2, 8)]
    features: Literal["generator", "discriminator"] = "generator"  # which of the two is the backbone that you get
    perceptual: NonNegative = 0.006  # the weight of matching feature maps
    perceptual_net: str | None = None  # a timm model with public weights, such as vgg19; None is the discriminator
    pixels_first: Share = 0.5  # the share of the run that has only the pixel term

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.adversarial or self.features == "generator", "A discriminator needs adversarial above 0.")


class SuperResolution(Adversarial):
    """SRGAN restores a crop from a shrunken copy, by pixel, perceptual and adversarial losses."""

    name = "super-resolution"
    summary = "SRGAN: enlarge a shrunken image, by pixel, perceptual and adversarial terms."
    paper = "https://arxiv.org/abs/1609.04802"
    task = "its enlargements reach a PSNR of {psnr:.1f} dB, where bicubic has {trivial_psnr:.1f}"
    settings: SuperResolutionSettings
    task_net: Enlarger
    critic: Critic

    @classmethod
    def defaults(cls, job: Job) -> SuperResolutionSettings:
        # Halving leaves a pixel error about a tenth of that after quartering, so the other terms shrink with it.
        share = 0.1 if job.small else 1.0
        return SuperResolutionSettings(
            augment=Views(views=1, area=(0.8, 1.0)),
            optim=Optim("adamw", lr=2e-3, weight_decay=0.0),
            batch_size=job.batch(32),
            adversarial=1e-3 * share,
            critic_rate=0.1,
            factor=2 if job.small else 4,
            perceptual=0.006 * share,
        )

    def __init__(self, model: Model, settings: SuperResolutionSettings) -> None:
        super().__init__(model, settings)
        generates = settings.features == "generator"
        side = self.sides[0]
        self.task_net = Enlarger(model if generates else copy.deepcopy(model), Options(side, factor=settings.factor))
        self.critic = Critic(model.architecture.channels, side) if generates else BackboneCritic(model)
        self.eye: Model | None = None  # the frozen network of the perceptual loss
        if settings.perceptual_net:
            self.eye = new_model(settings.perceptual_net, True, side, model.preprocessing.pixels, None, 0)
            self.eye.requires_grad_(False)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return the crop, and its bicubic enlargement after shrinking."""
        x, _ = self.crops(batch, dice)
        small = math.ceil(x.shape[-1] / self.settings.factor)
        return [x, scaled(scaled(x, (small, small)).clamp(0, 1), x.shape[2:]).clamp(0, 1)]

    def encode(self, views: list[Tensor]) -> Outputs:
        """Return the pixel term, and the sum of the perceptual and adversarial terms."""
        x, blurry = views
        fake = self.task_net(blurry)
        both = torch.cat([x, fake])  # together, in case there is batch norm
        maps = self.critic.maps(both)
        perceived = self.eye.maps(both) if self.eye else maps
        real_map, fake_map = perceived[max(0, len(perceived) - 2)].chunk(2)  # the last stage but one
        adversarial = self.settings.adversarial * taken_for(True, self.critic.logits(maps)[len(x) :])
        rest = self.settings.perceptual * squared_error(fake_map, real_map.detach()) + adversarial
        return self.by_image(squared_error(2 * fake, 2 * x), rest)

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        return (outputs[0] + (progress >= self.settings.pixels_first) * outputs[1]).mean()

    def critic_logits(self, views: list[Tensor]) -> Outputs:
        with torch.no_grad():
            both = torch.cat([views[0], self.task_net(views[1])])
        return self.by_image(*self.critic(both).chunk(2))

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        return {"psnr": psnr(self.task_net(views[1]), views[0]), "trivial_psnr": psnr(views[1], views[0])}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        return {"bicubic": views[1], "enlarged": self.task_net(views[1]), "true": views[0]}

    def kept_in_eval(self) -> list[nn.Module]:
        return [self.eye] if self.eye else []
