"""Context prediction: given a patch and one of its eight neighbours, tell which neighbour it is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Share
from selftaught.method.pretext.base import ClassificationPretext, Outputs, PretextSettings
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer
from selftaught.nets.transformers import from_patches
from selftaught.views import Dice, Views, tiles


@dataclass(frozen=True)
class RelativePositionSettings(PretextSettings):
    """These settings say how patches are cut, and which cues to their places are removed."""

    drop_colour: Share  # the share of patches that keep only one channel
    tile_scale: Share = 0.25  # a patch's side, as a share of the view's
    gap: Share = 0.5  # this and the next: as shares of a patch's side
    tile_jitter: Share = 7 / 96
    equalise: bool = True  # each patch's mean and deviation


class RelativePosition(ClassificationPretext):
    """Context prediction classifies where a patch lies relative to the middle one of a 3 x 3 grid."""

    name = "relative-position"
    summary = "Context prediction: tell which of a patch's eight neighbours another patch is."
    paper = "https://arxiv.org/abs/1505.05192"
    choices = 8
    settings: RelativePositionSettings

    @classmethod
    def defaults(cls, job: Job) -> RelativePositionSettings:
        """Colour fringes are finer than a small image's pixels, so there it drops colour less often."""
        augment = Views(views=1, area=(0.7, 1.0))
        drop_colour = 0.1 if job.small else 1.0
        return RelativePositionSettings(augment, scaling.muon(job), scaling.batch_for(job, 64), drop_colour)

    def __init__(self, model: Model, settings: RelativePositionSettings) -> None:
        super().__init__(model, settings)
        self.tile = model.side_at(settings.augment.view_scale * settings.tile_scale)
        self.answer = Head(2 * model.width, [Layer(model.width), Layer(8, norm="none", relu=False)])

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        settings = self.settings
        layout = self.tile, round(settings.gap * self.tile), round(settings.tile_jitter * self.tile)
        x, dice = self.crops(batch, dice, tiles.span(*layout))
        cut = tiles.cut_tiles(x, dice, *layout)
        if settings.equalise:
            cut = tiles.equalise(cut)
        return [tiles.drop_colour(cut, dice.repeat(9), settings.drop_colour)]

    def encode(self, views: list[Tensor]) -> Outputs:
        """The middle patch is paired with each of the others."""
        features = self.model(views[0]).unflatten(0, (9, -1))  # (9, N, width)
        around = torch.cat([features[:4], features[5:]])
        pairs = torch.cat([features[4].expand_as(around), around], dim=2).flatten(0, 1)  # (8 * N, 2 * width)
        places = torch.arange(len(pairs), device=pairs.device) // around.shape[1]
        return self.by_image(self.answer(pairs), places, each=8)

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        """Each place shows the patch that the network finds likeliest there."""
        cut = views[0].unflatten(0, (9, -1)).transpose(0, 1).flatten(2)  # (N, 9, values)
        best = self.encode(views)[0].view(8, -1, 8).softmax(2).argmax(0)
        best = best + (best >= 4)
        best = torch.cat([best[:, :4], torch.full_like(best[:, :1], 4), best[:, 4:]], dim=1)
        placed = cut.take_along_dim(best[:, :, None], 1)
        return {"patches": from_patches(cut, self.tile), "as placed": from_patches(placed, self.tile)}
