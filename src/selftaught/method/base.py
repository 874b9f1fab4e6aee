"""What every method provides. A method knows nothing of devices, precision or files."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.method.optim import Optim
from selftaught.model import Model
from selftaught.nets.backbones import is_resnet
from selftaught.nets.small import SMALL
from selftaught.settings import within
from selftaught.views import Dice, Views

# Weights that know nothing; that were trained elsewhere; or that were pretrained here, on the user's images.
Origin = Literal["random", "trained", "adapted"]


@dataclass(frozen=True)
class Job:
    """What a method's defaults may depend on."""

    images: int
    size: int
    backbone: str
    start: Origin
    room: int  # pixels of images that fit in a batch
    batch_size: int | None = None  # if the user chose one

    @property
    def delicate(self) -> bool:
        """Muon's full rates are measured only on ResNets and their like. Other trained weights must move gently."""
        return self.start != "random" and not (self.backbone in SMALL or is_resnet(self.backbone))

    def batch(self, preferred: int) -> int:
        """The user's batch size, or else the preferred one as far as it fits; never more than there are images."""
        fits = 2 ** max(3, int(math.log2(self.room / self.size**2)))
        return min(self.images, min(preferred, fits) if self.batch_size is None else self.batch_size)


@dataclass(frozen=True)
class Settings:
    augment: Views
    optim: Optim
    batch_size: int

    def __post_init__(self) -> None:
        within(self, 2, math.inf, "batch_size")


class Group(NamedTuple):
    parameters: list[nn.Parameter]
    rate: float = 1.0  # share of the optimiser's rate


class Phase(NamedTuple):
    """One update within a step. An adversarial method has two, each with its own parameters and optimiser."""

    name: str  # of its loss in the metrics
    groups: list[Group]
    optim: Optim
    encode: Callable[[list[Tensor]], Any]
    loss: Callable[[Any, Batch, Tensor], Tensor]


class Method(nn.Module):
    """Keep all state in parameters and buffers, and make schedules functions of `progress`; resuming is then exact."""

    name: ClassVar[str]
    summary: ClassVar[str]
    paper: ClassVar[str | None] = None
    public_start: ClassVar[bool] = False  # start from public weights unless told otherwise
    epochs: ClassVar[int] = 100  # when the user gives no budget
    fixed_shapes: ClassVar[bool] = True  # and no waiting on the host, so that a step can be compiled and replayed

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__()
        self.model, self.settings = model, settings  # the user gets `model`
        self.sides = model.side_at(settings.augment.view_scale), model.side_at(settings.augment.local_scale)

    @classmethod
    def defaults(cls, job: Job) -> Settings:
        raise NotImplementedError

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        return self.settings.augment(batch["images"], batch["aspect"], dice, self.sides)

    def encode(self, views: list[Tensor]) -> Any:
        """Views to outputs, in mixed precision. Without side effects."""
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch, progress: Tensor) -> Tensor:
        """A pure function of the whole batch, in fp32. `progress` runs from 0 to 1."""
        raise NotImplementedError

    def commit(self, outputs: Any, batch: Batch, progress: Tensor) -> None:
        """Update queues, banks and teachers in place, once a step, from the first phase's outputs."""

    def needs_calibration(self) -> bool:
        """Whether batch norm's statistics were gathered on views, and must be measured again on whole images."""
        return True

    def chance(self) -> float | None:
        """The loss of an encoder that tells nothing apart, if there is such a level."""
        return None

    def phases(self) -> list[Phase]:
        backbone = set(self.model.backbone.parameters())
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            Group([parameter for parameter in trained if parameter in backbone], self.settings.optim.backbone_rate),
            Group([parameter for parameter in trained if parameter not in backbone]),
        ]
        return [Phase("loss", groups, self.settings.optim, self.encode, self.loss)]
