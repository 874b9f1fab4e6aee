"""What methods share that send every view through one encoder and contrast it with the batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from selftaught.errors import require
from selftaught.method.base import Method, Settings
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer
from selftaught.settings import within


@dataclass(frozen=True)
class ContrastiveSettings(Settings):
    temperature: float
    hidden_width: int | None  # of the head; None takes the backbone's width
    output_width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        within(self, 1e-3, math.inf, "temperature")
        within(self, 1, 65536, "output_width", *["hidden_width"] * (self.hidden_width is not None))
        require(self.all_views > 1, "This method compares views, so it needs at least two. Use --set views=2.")

    @property
    def all_views(self) -> int:
        return self.augment.views + self.augment.local_views


class Contrastive(Method):
    settings: ContrastiveSettings

    def __init__(self, model: Model, settings: ContrastiveSettings) -> None:
        super().__init__(model, settings)
        layers = Layer(settings.hidden_width or model.width), Layer(settings.output_width, norm="plain", relu=False)
        model.head = Head(model.width, layers)

    def encode(self, views: list[Tensor]) -> Tensor:
        """(views, batch, output_width). Views of one size pass together, so batch norm cannot tell them apart."""
        z = self.model.head(torch.cat([self.model(x) for x in views]))
        return z.unflatten(0, (self.settings.all_views, -1))
