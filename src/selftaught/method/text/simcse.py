"""SimCSE: a sentence must find itself again under other dropout; or, given pairs, find its partner."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.data.sentences import Text
from selftaught.errors import require
from selftaught.losses.dictionary import info_nce
from selftaught.losses.vectors import unit
from selftaught.method.limits import Temperature
from selftaught.method.optim import Optim
from selftaught.method.text.base import TextMethod, TextSettings
from selftaught.model import TextModel
from selftaught.views import Dice


@dataclass(frozen=True)
class SimCSESettings(TextSettings):
    """These settings add the temperature of SimCSE's contrastive loss."""

    temperature: Temperature = 0.05


class SimCSE(TextMethod):
    """SimCSE contrasts sentence vectors within a batch. The positive is a partner, or the sentence again."""

    name = "simcse"
    summary = "SimCSE, on a text file or on pairs: sentence vectors from a Hugging Face encoder."
    paper = "https://arxiv.org/abs/2104.08821"
    task = "the mean cosine of two different sentences is {cosine:.2f}, and was {cosine_before:.2f}"
    epochs = 1
    settings: SimCSESettings

    @classmethod
    def defaults(cls, batch_size: int | None, rows: int) -> SimCSESettings:
        optim = Optim("adamw", lr=5e-5, weight_decay=0.0, warmup=0.0, schedule="linear")
        return SimCSESettings(optim, min(rows, batch_size or 64), tokens=32)

    @classmethod
    def rows_of(cls, text: Text) -> Text:
        """A repeated sentence would be its own negative."""
        return Text(list(dict.fromkeys(text.alike().rows)))

    def __init__(self, model: TextModel, settings: SimCSESettings) -> None:
        super().__init__(model, settings)
        # The first token's vector needs a head to train through, which is then dropped. The mean does not.
        self.head = torch.nn.Sequential()
        if settings.pooling == "first":
            self.head.extend([torch.nn.Linear(model.width, model.width), torch.nn.Tanh()])

    def check_data(self, text: Text) -> None:
        drops = any(isinstance(module, torch.nn.Dropout) and module.p for module in self.model.modules())
        problem = f"{self.model.name} has no dropout, so a sentence's two views would be the same."
        require(drops or len(text.rows[0]) > 1, f"{problem} Give pairs, or choose another --backbone.")

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return (sentences in a row, batch, length). A lone sentence comes twice, and dropout makes the two differ."""
        tokens = batch["tokens"].transpose(0, 1)
        return [tokens.expand(2, -1, -1) if len(tokens) == 1 else tokens]

    def encode(self, views: list[Tensor]) -> Tensor:
        return self.head(self.model(views[0].flatten(0, 1))).unflatten(0, views[0].shape[:2])

    def loss(self, z: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        """The negatives are the other rows' partners, and every row's third sentence."""
        index = batch["index"]
        owners = torch.cat([index, torch.full_like(index, -1)][: len(z) - 1])
        return info_nce(z[0], z[1], index, z[1:].flatten(0, 1), owners, self.settings.temperature)

    def cosines(self, views: list[Tensor]) -> Tensor:
        """Return the cosines (batch, batch) between the rows' first sentences."""
        z = unit(self.model(views[0][0]))
        return z @ z.T

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        cosines = self.cosines(views)
        return {"cosine": (cosines.sum() - len(cosines)) / max(1, cosines.numel() - len(cosines))}

    def examples(self, views: list[Tensor]) -> list[tuple[str, str]]:
        """Pair each sentence with its nearest later one in the batch, the closest pairs first."""
        sentences = [self.model.tokeniser.decode(row[row >= 0], skip_special_tokens=True) for row in views[0][0]]
        cosines, nearest = self.cosines(views).triu(1).max(1)
        return [(sentences[row], sentences[nearest[row]]) for row in cosines.argsort(descending=True)]

    def chance(self) -> float:
        return math.log(self.settings.batch_size)
