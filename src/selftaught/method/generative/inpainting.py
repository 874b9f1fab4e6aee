"""Context Encoder: fill the holes in an image. Squared error gets the layout right, and a critic asks for detail."""

from dataclasses import dataclass

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.pixels import psnr, squared_error, taken_for
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.generative.critics import Critic
from selftaught.method.limits import Share
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import Adversarial, AdversarialSettings, Outputs
from selftaught.model import Model
from selftaught.model.painters import Filler
from selftaught.model.task_nets import Options
from selftaught.views import Dice, Views
from selftaught.views.holes import Shape, draw_holes


@dataclass(frozen=True)
class InpaintingSettings(AdversarialSettings):
    """These settings choose the shape of the holes."""

    adversarial: Share  # the squared error takes the rest of the weight
    mask: Shape = "region"  # a hole that never moves teaches only its own border


class Inpainting(Adversarial):
    """A Context Encoder fills holes in a crop, by squared error and an adversarial loss."""

    name = "inpainting"
    summary = "Context Encoder: fill central, block or region holes, by reconstruction and a critic."
    paper = "https://arxiv.org/abs/1604.07379"
    task = "its fillings reach a PSNR of {psnr:.1f} dB, where the mean of the rest has {trivial_psnr:.1f}"
    settings: InpaintingSettings
    task_net: Filler

    @classmethod
    def defaults(cls, job: Job) -> InpaintingSettings:
        optim = Optim("adamw", lr=2e-3, weight_decay=0.0, momentum=0.5)
        batch = scaling.batch_for(job, 64)
        return InpaintingSettings(Views(views=1, area=(0.5, 1.0)), optim, batch, adversarial=0.001, critic_rate=0.1)

    def __init__(self, model: Model, settings: InpaintingSettings) -> None:
        super().__init__(model, settings)
        self.task_net = Filler(model, Options(self.sides[0]))
        self.critic = Critic(model.architecture.channels, self.sides[0])

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        x, dice = self.crops(batch, dice)
        return [x, draw_holes(self.settings.mask, dice, x.shape[-1])]

    def discriminate(self, x: Tensor, holes: Tensor) -> Tensor:
        """Return the critic's logits for what lies in the holes. Given the rest, it would look for the seam."""
        return self.critic(torch.where(holes, x, 0.5))

    def encode(self, views: list[Tensor]) -> Outputs:
        x, holes = views
        weight = self.settings.adversarial
        filling = self.task_net(x, holes)
        losses = (1 - weight) * squared_error(2 * filling, 2 * x, holes)  # the paper's pixels span -1 to 1
        if weight:
            losses = losses + weight * taken_for(True, self.discriminate(filling, holes))
        return self.by_image(losses)

    def critic_logits(self, views: list[Tensor]) -> Outputs:
        x, holes = views
        with torch.no_grad():
            filling = self.task_net(x, holes)
        return self.by_image(self.discriminate(x, holes), self.discriminate(filling, holes))

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        x, holes = views
        mean = (x * ~holes).sum((2, 3), keepdim=True) / (~holes).sum((2, 3), keepdim=True)
        return {"psnr": psnr(self.task_net(x, holes), x, holes), "trivial_psnr": psnr(mean, x, holes)}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        x, holes = views
        return {"holed": x.masked_fill(holes, 1), "filled": self.task_net.paint(x, holes), "true": x}
