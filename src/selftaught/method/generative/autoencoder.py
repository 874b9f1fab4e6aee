"""Autoencoders: squeeze an image into a short vector, and paint it again from that."""

from dataclasses import dataclass
from typing import Annotated

from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.losses.pixels import gaussian_kl, psnr, squared_error
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between, Width
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import Outputs, Pretext, PretextSettings
from selftaught.model import Model
from selftaught.nets.decoders import Generator
from selftaught.views import Dice, Views


@dataclass(frozen=True)
class AutoencoderSettings(PretextSettings):
    """These settings give the width of the bottleneck."""

    latent_width: Width = 128


class Autoencoder(Pretext):
    """An autoencoder reconstructs each crop from a short vector, by squared error."""

    name = "autoencoder"
    summary = "Autoencoder: paint the image again from a short vector. A baseline."
    paper = "https://doi.org/10.1126/science.1127647"
    task = "its reconstructions reach a PSNR of {psnr:.1f} dB, where the mean image has {trivial_psnr:.1f}"
    settings: AutoencoderSettings

    @classmethod
    def defaults(cls, job: Job) -> AutoencoderSettings:
        optim = Optim("adamw", lr=2e-3, weight_decay=0.0)
        return AutoencoderSettings(Views(views=1, area=(0.6, 1.0)), optim, scaling.batch_for(job, 64))

    def __init__(self, model: Model, settings: AutoencoderSettings) -> None:
        super().__init__(model, settings)
        self.code = nn.Linear(model.width, settings.latent_width)
        channels = model.architecture.channels
        self.decoder = Generator(settings.latent_width, channels, self.sides[0], min(512, model.width))

    def reconstruct(self, x: Tensor) -> Tensor:
        """Pass images through the backbone, the bottleneck and the decoder."""
        return self.decoder(self.code(self.model(x)))

    def encode(self, views: list[Tensor]) -> Outputs:
        return self.by_image(squared_error(self.reconstruct(views[0]), views[0]))

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        x = views[0]
        return {"psnr": psnr(self.reconstruct(x), x), "trivial_psnr": psnr(x.mean(0, keepdim=True), x)}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        return {"true": views[0], "painted": self.reconstruct(views[0])}


@dataclass(frozen=True)
class VAESettings(AutoencoderSettings):
    """These settings balance a VAE's reconstruction against its prior."""

    pixel_deviation: Annotated[float, Between(1e-3)] = (
        0.1  # of the Gaussian likelihood; lower gives sharper images and a looser prior
    )
    kl_warmup: Annotated[float, Between(1e-6, 1)] = (
        0.2  # the share of the run over which the KL term rises, lest the decoder ignore the code
    )


class VAE(Autoencoder):
    """A variational autoencoder reconstructs each crop from a sample of a Gaussian that it predicts."""

    name = "vae"
    summary = "Variational autoencoder: the vector is a Gaussian, held near the standard one. A baseline."
    paper = "https://arxiv.org/abs/1312.6114"
    settings: VAESettings

    @classmethod
    def defaults(cls, job: Job) -> VAESettings:
        return VAESettings(**vars(super().defaults(job)))

    def __init__(self, model: Model, settings: VAESettings) -> None:
        super().__init__(model, settings)
        self.log_variance = nn.Linear(model.width, settings.latent_width)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        x, dice = self.crops(batch, dice)
        return [x, dice.normal(self.settings.latent_width)]

    def encode(self, views: list[Tensor]) -> Outputs:
        """Return the two terms of the evidence bound. Each is a sum, divided by the number of an image's values."""
        x, noise = views
        features = self.model(x)
        mean = self.code(features)  # (N, latent width)
        log_variance = self.log_variance(features).clamp(max=8)
        z = mean + (log_variance / 2).exp() * noise
        error = squared_error(self.decoder(z), x) / (2 * self.settings.pixel_deviation**2)
        return self.by_image(error, gaussian_kl(mean, log_variance) / x[0].numel())

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        error, kl = outputs
        return (error + (progress / self.settings.kl_warmup).clamp(max=1) * kl).mean()

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        return super().pictures(views) | {"invented": self.decoder(views[1])}
