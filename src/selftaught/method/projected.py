"""What methods share that compare views of an image through a projection head."""

from dataclasses import dataclass
from itertools import combinations
from typing import Annotated

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.contrastive import Similarity
from selftaught.losses.vectors import unit, widen
from selftaught.method.base import Method, Settings
from selftaught.method.limits import Between, Temperature, Width
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer


@dataclass(frozen=True)
class ProjectedSettings(Settings):
    hidden_width: Annotated[int | None, Between(1, 65536)]  # of the head; None takes the backbone's width
    output_width: Width

    def __post_init__(self) -> None:
        super().__post_init__()
        least = self.fewest_views()
        require(self.all_views >= least, f"This method compares views. Use --set views={least}, or more.")

    def fewest_views(self) -> int:
        return 2

    @property
    def all_views(self) -> int:
        return self.augment.views + self.augment.local_views


@dataclass(frozen=True)
class ContrastiveSettings(ProjectedSettings):
    temperature: Temperature


class Projected(Method):
    settings: ProjectedSettings

    def __init__(self, model: Model, settings: ProjectedSettings) -> None:
        super().__init__(model, settings)
        self.hidden_width = settings.hidden_width or model.width
        model.head = Head(model.width, self.layers())

    def layers(self) -> list[Layer]:
        """Of the projection head."""
        raise NotImplementedError

    def encode(self, views: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return self.together(self.model, views)

    def together(self, net: Model, views: list[Tensor]) -> Tensor:
        """(views, batch, width). Views of one size pass together, so batch norm cannot tell them apart."""
        z = net.head(torch.cat([net(x) for x in views]))
        return z.unflatten(0, (-1, len(views[0]) // self.settings.augment.views))

    def apart(self, net: Model, views: list[Tensor]) -> Tensor:
        """(views, batch, width), with a pass for each view."""
        return torch.stack([net.logits(x) for x in self.each(views)])

    def each(self, views: list[Tensor]) -> list[Tensor]:
        """One (batch, channels, side, side) tensor for each view, the main ones first."""
        return [view for x in views for view in x.split(len(views[0]) // self.settings.augment.views)]


class Decorrelated(Projected):
    """A wide head whose dimensions must each say something of their own. No view is a target, so pairs count once."""

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width)] * 2 + [Layer(self.settings.output_width, norm="none", relu=False)]

    def encode(self, views: list[Tensor]) -> Tensor:
        return self.apart(self.model, views)

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        return torch.stack([self.pair_loss(a, b) for a, b in combinations(z, 2)]).mean()

    def pair_loss(self, a: Tensor, b: Tensor) -> Tensor:
        raise NotImplementedError


def output_rank(z: Tensor) -> dict[str, Tensor]:
    """About how many directions a batch's projections use: 1 over the mean square of their cosines."""
    z = unit(z[:256])
    return {"output_rank": len(z) ** 2 / (z @ z.T).square().sum().clamp(min=len(z))}


def partner_accuracy(z: Tensor, similarity: Similarity = "cosine") -> dict[str, Tensor]:
    """How often the first view's nearest second view, among up to 256, is of its own image."""
    first, second = (unit if similarity == "cosine" else widen)(z[:2, :256])
    scores = first @ second.T - (similarity == "euclidean") * second.square().sum(1) / 2
    return {"accuracy": (scores.argmax(1) == torch.arange(len(first), device=z.device)).float().mean()}
