"""Shuffle and Learn: are these three frames in order? Telling needs to know what moves, and how."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from selftaught.data.batches import Batch, Images
from selftaught.data.clips import Clips
from selftaught.method.base import Job
from selftaught.method.limits import Between
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import ClassificationPretext, Outputs, PretextSettings
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer
from selftaught.nets.pooling import average_to
from selftaught.views import Dice, Views

# Of five frames a < b < c < d < e. Only the middle frame differs between the first two, in order, and the rest.
TUPLES = ("bcd", "dcb", "bad", "dab", "bed", "deb")


@dataclass(frozen=True)
class FrameOrderSettings(PretextSettings):
    """These settings say how far apart the frames of a clip may lie."""

    frame_gap: Annotated[int, Between(1, 1000)] = (
        4  # the most frames from one of the five to the next; a video gives 15 a second
    )


class FrameOrder(ClassificationPretext):
    """Shuffle and Learn classifies triples of a video's frames as in order or shuffled."""

    name = "frame-order"
    summary = "Shuffle and Learn: tell whether three frames of a video are in order."
    paper = "https://arxiv.org/abs/1603.08561"
    reads = "clips"
    choices = 2
    settings: FrameOrderSettings

    @classmethod
    def defaults(cls, job: Job) -> FrameOrderSettings:
        return FrameOrderSettings(Views(views=1, area=(0.6, 1.0)), Optim("sgd", 0.03, weight_decay=5e-4), job.batch(32))

    def __init__(self, model: Model, settings: FrameOrderSettings) -> None:
        super().__init__(model, settings)
        channels = model.map_shapes(self.sides[0])[-1][0]
        self.each_frame = Head(16 * channels, [Layer(256)])  # it reads a grid, since motion is about places
        self.answer = Head(3 * 256, [Layer(256), Layer(2, norm="none", relu=False)])

    def source(self, images: Images) -> Images:
        return Clips(images.store, images.device, images.rows, self.settings.frame_gap)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return (5 * N, C, side, side). Equal dice give a clip's five frames the same crop and colours."""
        frames = [batch | {"images": images} for images in batch["clip"].unbind(1)]
        return [torch.cat([self.crops(frame, Dice(dice.seeds))[0] for frame in frames])]

    def encode(self, views: list[Tensor]) -> Outputs:
        """The ordered tuples count twice, so that the two classes are balanced."""
        grid = average_to(self.model.maps(views[0])[-1], 4)
        frames = dict(zip("abcde", self.each_frame(grid.flatten(1)).chunk(5), strict=True))
        triples = [torch.cat([frames[f] for f in three], dim=1) for three in TUPLES[:2] + TUPLES]  # 8 of (N, 3 * 256)
        logits = self.answer(torch.cat(triples))
        in_order = torch.arange(len(logits), device=logits.device) < len(logits) // 2
        return self.by_image(logits, in_order.long(), each=8)

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        """Show the frame, of a, c and e, that the network would put between b and d."""
        frames = views[0].unflatten(0, (5, -1))
        scores = self.encode(views)[0].view(8, -1, 2).softmax(2)[..., 1]  # (tuples, N)
        chosen = 2 * scores[[4, 0, 6]].argmax(0)
        between = frames[chosen, torch.arange(len(chosen), device=chosen.device)]
        return {"before": frames[1], "its choice": between, "after": frames[3], "right one": frames[2]}
