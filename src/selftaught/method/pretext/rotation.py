"""RotNet: which of four quarter turns was the image given? Telling needs to know what is in it."""

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.pretext.base import ClassificationPretext, Outputs, PretextSettings
from selftaught.model import Model
from selftaught.views import Dice, Views


class Rotation(ClassificationPretext):
    """RotNet classifies which of four quarter turns an image was given."""

    name = "rotation"
    summary = "RotNet: tell which of four quarter turns an image was given."
    paper = "https://arxiv.org/abs/1803.07728"
    choices = 4

    @classmethod
    def defaults(cls, job: Job) -> PretextSettings:
        return PretextSettings(Views(views=1, area=(0.6, 1.0)), scaling.muon(job), scaling.batch_for(job, 64))

    def __init__(self, model: Model, settings: PretextSettings) -> None:
        super().__init__(model, settings)
        require(not settings.augment.turns, "These images have no right way up for rotation to find. Use multiview.")
        self.answer = nn.Linear(model.width, 4)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """All four turns share the batch. They move whole pixels, so no resampling gives them away."""
        x, _ = self.crops(batch, dice)
        return [torch.cat([x.rot90(turns, (2, 3)) for turns in range(4)])]

    def encode(self, views: list[Tensor]) -> Outputs:
        (x,) = views
        turns = torch.arange(len(x), device=x.device) // (len(x) // 4)
        return self.by_image(self.answer(self.model(x)), turns, each=4)

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        x = views[0].unflatten(0, (4, -1))
        turned = torch.stack([x[number % 4, number] for number in range(min(8, x.shape[1]))])
        guesses = self.answer(self.model(turned)).argmax(1).tolist()
        undone = [image.rot90(-turns, (1, 2)) for image, turns in zip(turned, guesses, strict=True)]
        return {"turned": turned, "turned back": torch.stack(undone)}
