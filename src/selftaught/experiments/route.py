"""The settings of a study's cell that say which stages it trains, and on what size of network."""

import re
from dataclasses import dataclass

from selftaught.errors import UserError, require
from selftaught.method import MAE
from selftaught.nets.backbones import is_plain_vit
from selftaught.settings import within


@dataclass(frozen=True)
class Route:
    """A route holds those of a cell's settings that are not pretraining's own."""

    length: float = 1.0  # of pretraining, against the study's
    width: float = 1.0  # this and the next three change the backbone
    depth: int | None = None
    selective: bool = False
    transformer: bool = False
    projected: bool = False  # score the head's output, not the backbone's
    labels: float | None = None  # fine-tune on this share of the labels, in place of a linear probe
    head_layer: int = 0
    distilled: bool = False  # and then distil
    supervised: bool = False  # train on the labels alone, in place of pretraining

    def __post_init__(self) -> None:
        within(self, 1e-3, 100, "length", "width")
        within(self, 1e-9, 1, "labels")
        require(
            self.labels or not (self.distilled or self.head_layer), "distilled and head_layer need labels, a share."
        )

    @property
    def resizes(self) -> bool:
        return (self.width, self.depth, self.selective) != (1, None, False)

    def backbone(self, base: str, side: int) -> str:
        """Return the name of the backbone `base` in this route's size, for images of about `side` pixels."""
        if self.transformer and not is_plain_vit(base):
            return MAE.default_backbone(side)
        if not self.resizes:
            return base
        if tiny := re.fullmatch(r"tiny(?:_([\d.]+)x)?", base):
            if not (self.depth or self.selective):
                return f"tiny_{self.width * float(tiny[1] or 1):g}x".removesuffix("_1x")
            base = "resnet10_0.25x"  # it stands in for `tiny`, which has only one depth
        match = re.fullmatch(r"resnet(\d\d+)(?:_([\d.]+)x)?", base)
        if not match:
            raise UserError(f"This study changes the backbone's size, which {base} lacks. Use tiny or resnet18.")
        return f"resnet{self.depth or match[1]}_{self.width * float(match[2] or 1):g}x" + "_sk" * self.selective
