"""Colorization: from an image's lightness, predict its colours. That takes knowing grass from sky."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.pixels import psnr, rebalanced_bins, squared_error
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.pretext.base import Outputs, Pretext, PretextSettings
from selftaught.model import Model
from selftaught.model.painters import Colouriser
from selftaught.model.task_nets import Options
from selftaught.nets.pooling import average_to
from selftaught.views import Dice, Views, lab

GREY = 5  # an image with no |a| or |b| above this teaches nothing
NEEDS_COLOUR = "colorization needs RGB images that have colour. Use another method, such as multiview."


@dataclass(frozen=True)
class ColorizationSettings(PretextSettings):
    """These settings choose how colours are learned, and how they are painted."""

    loss: Literal["bins", "l2"] = "bins"  # classify each pixel's colour, or regress it, which gives duller ones
    vivid: bool = False  # paint with the paper's annealed mean: bolder, and further from the true colours


class Colorization(Pretext):
    """Colorization predicts the a and b channels of Lab colour from lightness."""

    name = "colorization"
    summary = "Colorization: predict colour from lightness, over rebalanced bins or by regression."
    paper = "https://arxiv.org/abs/1603.08511"
    task = "its colours reach a PSNR of {psnr:.1f} dB, where grey has {trivial_psnr:.1f}"
    settings: ColorizationSettings
    task_net: Colouriser

    @classmethod
    def defaults(cls, job: Job) -> ColorizationSettings:
        return ColorizationSettings(Views(views=1, area=(0.5, 1.0)), scaling.muon(job), scaling.batch_for(job, 64))

    def __init__(self, model: Model, settings: ColorizationSettings) -> None:
        super().__init__(model, settings)
        require(model.architecture.channels == 3, NEEDS_COLOUR)
        self.task_net = Colouriser(model, Options(self.sides[0], bins=settings.loss == "bins", vivid=settings.vivid))

    def check_data(self, images: Tensor) -> None:
        require(lab.to_lab(images)[:, 1:].abs().max() > GREY, NEEDS_COLOUR)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return the crop, its ab at the decoder's side, each pixel's five nearest bins, and their shares."""
        x, _ = self.crops(batch, dice)
        ab = average_to(lab.to_lab(x)[:, 1:], self.task_net.decoder.side)  # (N, 2, H, W)
        a, b = self.task_net.bins.T
        squares = (ab[:, 0, ..., None] - a) ** 2 + (ab[:, 1, ..., None] - b) ** 2  # (N, H, W, bins)
        squares, bins = squares.topk(5, largest=False)
        shares = (-squares / (2 * 5**2)).softmax(3)  # a Gaussian kernel of deviation 5
        return [x, ab, bins.movedim(3, 1), shares.movedim(3, 1)]

    def encode(self, views: list[Tensor]) -> Outputs:
        """Return each crop's loss, and the share of the crop that each colour bin covers."""
        x, ab, bins, shares = views
        if self.settings.loss == "l2":
            losses = squared_error(self.task_net(x), ab / 110)
        else:
            losses = rebalanced_bins(self.task_net(x), bins, shares, self.task_net.weights())
        cover = shares.new_zeros(len(x), len(self.task_net.bins)).scatter_add_(1, bins.flatten(1), shares.flatten(1))
        return self.by_image(losses * (ab.abs().amax((1, 2, 3)) > GREY), cover / ab[0, 0].numel())

    def commit(self, outputs: Outputs, batch: Batch, progress: Tensor) -> None:
        self.task_net.prior.lerp_(outputs[1].mean((0, 1)), 0.05)

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        grey, painted, x = self.pictures(views).values()
        return {"psnr": psnr(painted, x), "trivial_psnr": psnr(grey, x)}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        grey = lab.without_colour(views[0])
        return {"grey": grey, "coloured": self.task_net.paint(grey, torch.empty(0)), "true": views[0]}
