"""How the scores of a linear head become answers. An export copies this source, so it uses only torch."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Readout:
    """A readout names a head's outputs, and turns its scores (B, names) into answers by name."""

    task: ClassVar[str]
    names: tuple[str, ...]

    def activate(self, scores: Tensor) -> Tensor:
        """Return the probabilities, or the values, that these scores stand for."""
        return scores

    def decide(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the answers that follow from what `activate` gives."""
        return {"probabilities": outputs}

    def __call__(self, scores: Tensor) -> dict[str, Tensor]:
        return self.decide(self.activate(scores))


@dataclass(frozen=True)
class OneClass(Readout):
    """The label is the likeliest class, unless the class numbered `watched` reaches the probability `threshold`."""

    task = "classify"
    watched: int | None = None
    threshold: float = 1.0

    def activate(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1)

    def decide(self, outputs: Tensor) -> dict[str, Tensor]:
        label = outputs.argmax(-1)
        if self.watched is not None:
            label = torch.where(outputs[..., self.watched] >= self.threshold, self.watched, label)
        return {"probabilities": outputs, "label": label}


@dataclass(frozen=True)
class SeveralLabels(Readout):
    """Each label has a probability of its own."""

    task = "multilabel"

    def activate(self, scores: Tensor) -> Tensor:
        return scores.sigmoid()


@dataclass(frozen=True)
class Number(Readout):
    """The value has an interval of `margin` to each side. A grade and its interval stay `within` the scale's ends."""

    task = "regress"
    margin: float = 0.0
    within: tuple[float, float] | None = None

    def decide(self, outputs: Tensor) -> dict[str, Tensor]:
        value = self._clamp(outputs[..., 0])
        return {"value": value, "low": self._clamp(value - self.margin), "high": self._clamp(value + self.margin)}

    def _clamp(self, values: Tensor) -> Tensor:
        return values.clamp(*self.within) if self.within else values


READOUTS = {kind.task: kind for kind in (OneClass, SeveralLabels, Number)}
