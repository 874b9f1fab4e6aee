"""A GAN. The backbone is its discriminator (DCGAN), or an encoder that learns to invert the generator (BiGAN)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.pixels import sliced_distance, taken_for
from selftaught.method.base import Job
from selftaught.method.generative.critics import BackboneCritic, Critic
from selftaught.method.limits import Width
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import Adversarial, AdversarialSettings, Outputs
from selftaught.model import Model
from selftaught.nets.decoders import Generator
from selftaught.nets.heads import Head, Layer
from selftaught.views import Dice, Views


@dataclass(frozen=True)
class GANSettings(AdversarialSettings):
    """These settings choose between DCGAN and BiGAN, and give the width of the generator's input."""

    features: Literal["discriminator", "encoder"] = "discriminator"  # the role of the backbone that you get
    latent_width: Width = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.adversarial, "A GAN has no other loss, so adversarial must be above 0.")


class GAN(Adversarial):
    """A GAN trains a generator against a critic. The backbone is the critic, or an encoder of real images."""

    name = "gan"
    summary = "A GAN, with features from its discriminator (DCGAN) or from an encoder (BiGAN). A baseline."
    paper = "https://arxiv.org/abs/1511.06434"
    task = "its samples lie {distance:.3f} from real images, where the mean image lies {trivial_distance:.3f}"
    settings: GANSettings
    critic: Critic

    @classmethod
    def defaults(cls, job: Job) -> GANSettings:
        optim = Optim("adamw", lr=1e-3, weight_decay=0.0, momentum=0.5, schedule="linear")
        return GANSettings(Views(views=1, area=(0.8, 1.0)), optim, job.batch(32), 1.0, critic_rate=0.3)

    def __init__(self, model: Model, settings: GANSettings) -> None:
        super().__init__(model, settings)
        channels = model.architecture.channels
        latent = settings.latent_width
        self.bigan = settings.features == "encoder"
        self.generator = Generator(latent, channels, self.sides[0], min(512, model.width))
        self.critic = Critic(channels, self.sides[0]) if self.bigan else BackboneCritic(model)
        if self.bigan:
            self.code = Head(model.width, [Layer(latent, norm="plain", relu=False)])
            self.joint = nn.Sequential(nn.Linear(self.critic.width + latent, 512), nn.LeakyReLU(0.2), nn.Linear(512, 1))
            self.left_out = [self.joint]  # it belongs to the critic

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        x, dice = self.crops(batch, dice)
        return [x, dice.normal(self.settings.latent_width)]

    def discriminate(self, x: Tensor, z: Tensor) -> Tensor:
        """Return logits for images, with their codes in BiGAN. Pass real and fake apart, or the generator collapses."""
        maps = self.critic.maps(x)
        logits = self.critic.logits(maps)  # (N,)
        if not self.bigan:
            return logits
        pairs = torch.cat([maps[-1].mean((2, 3)), z], dim=1)
        return logits + self.joint(pairs)[:, 0]

    def encode(self, views: list[Tensor]) -> Outputs:
        """Return the critic's loss with the labels swapped. Only an encoder can change how real pairs look."""
        x, z = views
        losses = taken_for(True, self.discriminate(self.generator(z), z))
        if self.bigan:
            losses = losses + taken_for(False, self.discriminate(x, self.code(self.model(x))))
        return self.by_image(self.settings.adversarial * losses)

    def critic_logits(self, views: list[Tensor]) -> Outputs:
        x, z = views
        with torch.no_grad():
            fake = self.generator(z)
            code = self.code(self.model(x)) if self.bigan else z
        return self.by_image(self.discriminate(x, code), self.discriminate(fake, z))

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        x, z = views
        directions = Dice(torch.arange(64, device=x.device)).normal(x[0].numel())
        candidates = {"distance": self.generator(z), "trivial_distance": x.mean(0).expand_as(x)}
        return {name: sliced_distance(images, x, directions) for name, images in candidates.items()}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        x, z = views
        inverted = {"painted": self.generator(self.code(self.model(x)))} if self.bigan else {}
        return {"true": x} | inverted | {"invented": self.generator(z)}
