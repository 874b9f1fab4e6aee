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
    """Every method on text has these settings."""

    optim: Optim
    batch_size: Annotated[int, Between(2)]
    tokens: Annotated[int, Between(3, 512)]  # that a sentence is cut to in training
    pooling: Pooling = "mean"  # of a sentence's tokens, for its vector


class TextMethod(Trainable):
    """A text method trains a Hugging Face encoder on sentences, or on pairs of them."""

    reads = "text"
    fixed_shapes = False  # a batch is as long as its longest sentence
    predicts_tokens: ClassVar[bool] = False  # it needs the encoder's head for that
    model: TextModel
    settings: TextSettings

    def __init__(self, model: TextModel, settings: TextSettings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        model.pooling = settings.pooling

    @classmethod
    def defaults(cls, batch_size: int | None, rows: int) -> TextSettings:
        """Return the settings for that many rows of text, with the user's batch size if there is one."""
        raise NotImplementedError

    @classmethod
    def rows_of(cls, text: Text) -> Text:
        """Return the rows to train on, from a file's sentences or pairs."""
        raise NotImplementedError

    def check_data(self, text: Text) -> None:
        """Refuse, before training starts, if this encoder cannot learn from this text."""

    def examples(self, views: list[Tensor]) -> list[tuple[str, str]]:
        """Return inputs with the network's outputs for them, for the report."""
        raise NotImplementedError
