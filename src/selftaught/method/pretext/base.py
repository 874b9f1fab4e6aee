"""What tasks share that make their own labels from a crop."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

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
    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.augment.local_views, "This method has no use for local_views. Leave that setting out.")


class Pretext(Method):
    def crops(self, batch: Batch, dice: Dice, side: int | None = None) -> tuple[Tensor, Dice]:
        """(views * batch, C, side, side), and dice with a row for each."""
        (x,) = self.settings.augment(batch["images"], batch["aspect"], dice, (side or self.sides[0], 0))
        return x, dice.repeat(self.settings.augment.views)

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        """Where `encode` gives each crop's own loss first."""
        return outputs[0].mean()

    def by_image(self, *rows: Tensor, each: int = 1) -> Outputs:
        """Tensors with `each` rows for every crop, in the shape that `encode` returns."""
        return tuple(tensor.unflatten(0, (each * self.settings.augment.views, -1)) for tensor in rows)


class ClassificationPretext(Pretext):
    """A task with one right answer among `choices`. `encode` gives the scores and the answers."""

    task = "it answers {accuracy:.1%} of its questions rightly, where chance is {trivial_accuracy:.1%}"
    choices: int

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        return cross_entropy(outputs[0].flatten(0, 1), outputs[1].flatten())

    def measures(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"accuracy": (outputs[0].argmax(2) == outputs[1]).float().mean()}

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        return self.measures(self.encode(views), batch) | {"trivial_accuracy": torch.tensor(1 / self.choices)}

    def chance(self) -> float:
        return math.log(self.choices)


@dataclass(frozen=True)
class AdversarialSettings(PretextSettings):
    adversarial: NonNegative  # the weight of fooling the critic; 0 does without one
    critic_rate: Annotated[float, Between(1e-6)]  # as a share of lr


class Adversarial(Pretext):
    """Two updates a step: the network's, and then that of a critic, which learns to tell its work from the real."""

    settings: AdversarialSettings
    critic: nn.Module

    def critics(self) -> list[nn.Module]:
        return [self.critic]

    def judge(self, views: list[Tensor]) -> Outputs:
        """The critic's scores of the real and of the made, as `encode` would return them."""
        raise NotImplementedError

    def critic_loss(self, outputs: Any, batch: Batch, progress: Tensor) -> Tensor:
        return (taken_for(True, outputs[0]) + taken_for(False, outputs[1])).mean()

    def groups(self) -> list[Group]:
        return self.all_but(*self.critics())

    def phases(self) -> list[Phase]:
        optim, others = self.settings.optim, [weight for group in self.groups() for weight in group.parameters]
        critic = replace(optim, lr=optim.lr * self.settings.critic_rate)
        second = Phase("critic", self.all_but(*others), critic, self.judge, self.critic_loss)
        return super().phases() + [second] * (self.settings.adversarial > 0)
