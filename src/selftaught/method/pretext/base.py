"""Bases for pretext tasks, which make their own targets from a crop."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.pixels import taken_for
from selftaught.losses.supervised import cross_entropy
from selftaught.method.base import Method, Settings
from selftaught.method.limits import Between, NonNegative
from selftaught.method.trainable import Group, Phase
from selftaught.views import Dice

Outputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class PretextSettings(Settings):
    """These settings refuse local views, which no pretext task uses."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.augment.local_views, "This method has no use for local_views. Leave that setting out.")


class Pretext(Method):
    """A pretext task makes its own targets from a crop of each image, and compares no views."""

    def crops(self, batch: Batch, dice: Dice, side: int | None = None) -> tuple[Tensor, Dice]:
        """Return augmented crops (views * batch, C, side, side), and dice with a row for each."""
        (x,) = self.settings.augment(batch["images"], batch["aspect"], dice, (side or self.sides[0], 0))
        return x, dice.repeat(self.settings.augment.views)

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        """By default, `encode` returns each crop's own loss first, and this is their mean."""
        return outputs[0].mean()

    def by_image(self, *rows: Tensor, each: int = 1) -> Outputs:
        """Reshape tensors with `each` rows for every crop to (each * views, batch, ...), as `encode` must."""
        return tuple(tensor.unflatten(0, (each * self.settings.augment.views, -1)) for tensor in rows)


class ClassificationPretext(Pretext):
    """Such a task has one right class among `choices`. Its `encode` returns logits and labels."""

    task = "it answers {accuracy:.1%} of its questions rightly, where chance is {trivial_accuracy:.1%}"
    choices: int

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        logits, labels = outputs
        return cross_entropy(logits.flatten(0, 1), labels.flatten())

    def measures(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"accuracy": (outputs[0].argmax(2) == outputs[1]).float().mean()}

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        return self.measures(self.encode(views), batch) | {"trivial_accuracy": torch.tensor(1 / self.choices)}

    def chance(self) -> float:
        return math.log(self.choices)


@dataclass(frozen=True)
class AdversarialSettings(PretextSettings):
    """These settings weigh the adversarial loss, and give the critic's learning rate."""

    adversarial: NonNegative  # the weight of fooling the critic; 0 does without one
    critic_rate: Annotated[float, Between(1e-6)]  # as a share of lr


class Adversarial(Pretext):
    """Such a task updates the network and then a critic, which learns to tell real inputs from fake ones.

    The second update trains all that the first leaves out: `critic`, and whatever is in `left_out`.
    """

    settings: AdversarialSettings
    critic: nn.Module

    def critic_logits(self, views: list[Tensor]) -> Outputs:
        """Return the critic's logits for real inputs and for fake ones, each (views, batch)."""
        raise NotImplementedError

    def critic_loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        """Return the critic's binary cross-entropy."""
        return (taken_for(True, outputs[0]) + taken_for(False, outputs[1])).mean()

    def groups(self) -> list[Group]:
        return self.all_but(self.critic, *self.left_out)

    def phases(self) -> list[Phase]:
        if not self.settings.adversarial:
            return super().phases()
        others = [weight for group in self.groups() for weight in group.parameters]
        optim = replace(self.settings.optim, lr=self.settings.optim.lr * self.settings.critic_rate)
        return [*super().phases(), Phase("critic", self.all_but(*others), optim, self.critic_logits, self.critic_loss)]
