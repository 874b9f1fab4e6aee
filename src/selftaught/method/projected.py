"""What methods share that compare views of an image through a projection head."""

from dataclasses import dataclass
from itertools import combinations
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.contrastive import Similarity
from selftaught.losses.vectors import unit, widen
from selftaught.method.base import Method, Settings
from selftaught.method.limits import Between, Temperature, Width
from selftaught.method.memory import Bank
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer


@dataclass(frozen=True, kw_only=True)
class JointSettings(Settings):
    """Methods that compare embeddings can train a part of a trained transformer. Without these, all of it learns."""

    last_blocks: Annotated[int | None, Between(1, 1024)] = None  # that learn in full
    lora_rank: Annotated[int | None, Between(1, 1024)] = None  # of the changes to the other blocks' attention


@dataclass(frozen=True, kw_only=True)
class ProjectedSettings(JointSettings):
    """These settings add the widths of a projection head."""

    hidden_width: Annotated[int | None, Between(1, 65536)] = None  # of the head; None takes the backbone's width
    output_width: Width = 128
    fewest_views = 2  # that the method needs of each image; this is no field, so --set cannot change it

    def __post_init__(self) -> None:
        super().__post_init__()
        least = self.fewest_views
        require(self.all_views >= least, f"This method compares views. Use --set views={least}, or more.")

    @property
    def all_views(self) -> int:
        """Count the main and the local views of each image."""
        return self.augment.views + self.augment.local_views


@dataclass(frozen=True)
class ContrastiveSettings(ProjectedSettings):
    """These settings add the temperature that divides similarities before a softmax."""

    temperature: Temperature


class Projected(Method):
    """A projected method puts a head on the backbone, and takes its loss on the head's outputs."""

    settings: ProjectedSettings

    def __init__(self, model: Model, settings: ProjectedSettings) -> None:
        super().__init__(model, settings)
        self.hidden_width = settings.hidden_width or model.width
        model.head = Head(model.width, self.layers())

    def layers(self) -> list[Layer]:
        """Describe the layers of the projection head."""
        raise NotImplementedError

    def encode(self, views: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return self.together(self.model, views)

    def together(self, net: Model, views: list[Tensor]) -> Tensor:
        """Project views to (views, batch, width). Those of one size share a pass, and so batch norm's statistics."""
        z = net.head(torch.cat([net(x) for x in views]))
        return z.unflatten(0, (-1, len(views[0]) // self.settings.augment.views))

    def apart(self, net: Model, views: list[Tensor]) -> Tensor:
        """Project views to (views, batch, width), with a pass for each view."""
        return torch.stack([net.logits(x) for x in self.each(views)])

    def each(self, views: list[Tensor]) -> list[Tensor]:
        """Split views into one (batch, channels, side, side) tensor each, the main ones first."""
        return [view for x in views for view in x.split(len(views[0]) // self.settings.augment.views)]


class Banked(Projected):
    """Such a method can keep a memory bank, which starts from the network's projections of the whole images."""

    has_bank = True

    def allocate(self, images: int) -> None:
        if self.has_bank:
            self.bank = Bank(images, self.settings.output_width)

    def needs_refresh(self, epoch: int) -> bool:
        return epoch == 0 and self.has_bank

    def refresh(self, features: Tensor, rng: np.random.Generator) -> None:
        self.bank.fill(self.model.head(features))


class Decorrelated(Projected):
    """Such a method decorrelates a wide head's dimensions. Its loss is symmetric, so each pair counts once."""

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width)] * 2 + [Layer(self.settings.output_width, norm="none", relu=False)]

    def encode(self, views: list[Tensor]) -> Tensor:
        return self.apart(self.model, views)

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        return torch.stack([self.pair_loss(a, b) for a, b in combinations(z, 2)]).mean()

    def pair_loss(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the loss between two views' projections, each (batch, width)."""
        raise NotImplementedError


def output_rank(z: Tensor) -> dict[str, Tensor]:
    """Estimate how many directions a batch's projections use, as 1 over the mean square of their cosines."""
    z = unit(z[:256])
    return {"output_rank": len(z) ** 2 / (z @ z.T).square().sum().clamp(min=len(z))}


def partner_accuracy(z: Tensor, similarity: Similarity = "cosine") -> dict[str, Tensor]:
    """Measure how often a first view's nearest second view, among up to 256, is of its own image."""
    scale = unit if similarity == "cosine" else widen
    first, second = scale(z[:2, :256])  # each (N, width)
    scores = first @ second.T - (similarity == "euclidean") * second.square().sum(1) / 2  # (N, N)
    return {"accuracy": (scores.argmax(1) == torch.arange(len(first), device=z.device)).float().mean()}
