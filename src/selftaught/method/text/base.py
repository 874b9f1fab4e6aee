"""What methods on text share."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from torch import Tensor

from selftaught.data.sentences import Text
from selftaught.method.limits import Between, Limited
from selftaught.method.optim import Optim
from selftaught.method.trainable import Trainable
from selftaught.model.text import Pooling, TextModel


@dataclass(frozen=True)
class TextSettings(Limited):
    optim: Optim
    batch_size: Annotated[int, Between(2)]
    tokens: Annotated[int, Between(3, 512)]  # that a sentence is cut to in training
    pooling: Pooling = "mean"  # of a sentence's tokens, for its vector


class TextMethod(Trainable):
    reads = "text"
    fixed_shapes = False  # a batch is as long as its longest sentence
    predicts_tokens: ClassVar[bool] = False  # it needs the encoder's head for that
    model: TextModel
    settings: TextSettings

    def __init__(self, model: TextModel, settings: TextSettings) -> None:
        super().__init__()
        self.model, self.settings, model.pooling = model, settings, settings.pooling

    @classmethod
    def defaults(cls, batch_size: int | None, rows: int) -> TextSettings:
        raise NotImplementedError

    @classmethod
    def rows_of(cls, text: Text) -> Text:
        """What it learns from, of a file's sentences or pairs."""
        raise NotImplementedError

    def check_data(self, text: Text) -> None:
        """Refuse, before training starts, if this encoder cannot learn from this text."""

    def examples(self, views: list[Tensor]) -> list[tuple[str, str]]:
        """A few questions and the network's answers, for the report."""
        raise NotImplementedError
