"""What every method on images provides, and what its defaults may depend on."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from torch import Tensor, nn

from selftaught.data.batches import Batch, Images
from selftaught.method.limits import Between, Limited
from selftaught.method.optim import Optim
from selftaught.method.trainable import Trainable
from selftaught.model import Model
from selftaught.model.task_nets import TaskNet
from selftaught.nets.backbones import is_resnet
from selftaught.nets.small import SMALL
from selftaught.views import Dice, Views

# The starting weights are random, trained elsewhere (such as public ones), or adapted here to the user's images.
Origin = Literal["random", "trained", "adapted"]


@dataclass(frozen=True)
class Job:
    """A job describes the data, backbone and hardware of a run, from which a method chooses its defaults."""

    images: int
    size: int
    backbone: str
    start: Origin
    pixel_budget: int  # pixels of images that fit in a batch
    batch_size: int | None = None  # if the user chose one
    width: int = 512  # of the backbone's features
    channels: int = 3
    processes: int = 1
    domain: str = "photo"

    @property
    def small(self) -> bool:
        """Images are small if they call for a paper's CIFAR recipe, and not its ImageNet one."""
        return self.size <= 64

    @property
    def needs_low_lr(self) -> bool:
        """Trained backbones other than ResNets need a low rate, since Muon's full one is unmeasured on them."""
        return self.start != "random" and not (self.backbone in SMALL or is_resnet(self.backbone))

    def batch(self, preferred: int) -> int:
        """Return the user's batch size, or the preferred one as far as it fits, and at most the number of images."""
        fits = 2 ** max(3, int(math.log2(self.processes * self.pixel_budget / self.size**2)))
        preferred = max(preferred, min(preferred, 16) * self.processes)
        return min(self.images, min(preferred, fits) if self.batch_size is None else self.batch_size)


@dataclass(frozen=True)
class Settings(Limited):
    """Every method on images has these settings. `--set` can change each field, and those of its parts."""

    augment: Views
    optim: Optim
    batch_size: Annotated[int, Between(2)]


class Method(Trainable):
    """A method trains a `Model` on images. A subclass provides `defaults`, `encode` and `loss`."""

    public_start: ClassVar[bool] = False  # start from public weights unless told otherwise
    last_blocks: ClassVar[int | None] = None  # of a trained transformer that learn unless told otherwise; None is all
    model: Model
    settings: Settings
    task_net: TaskNet | None  # for `predict`

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.task_net = None
        self.sides = model.side_at(settings.augment.view_scale), model.side_at(settings.augment.local_scale)

    @classmethod
    def defaults(cls, job: Job) -> Settings:
        """Return the settings that suit this job, before the user's changes."""
        raise NotImplementedError

    @classmethod
    def default_backbone(cls, side: int) -> str | None:
        """Name the default backbone for images of about `side` pixels, or return None for the usual one."""
        return None

    def source(self, images: Images) -> Images:
        """Return what the method trains on. Override it if a batch needs more than single images, such as clips."""
        return images

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        return self.settings.augment(batch["images"], batch["aspect"], dice, self.sides)

    def check_data(self, images: Tensor) -> None:
        """Refuse a sample of the user's images, before training starts, if the method cannot learn from them."""

    def cost(self) -> float:
        """Return what training on one image costs, against training on that image whole and once."""
        augment = self.settings.augment
        main, local = ((side / self.model.preprocessing.size) ** 2 for side in self.sides)
        return augment.views * main + augment.local_views * local

    def kept_in_eval(self) -> list[nn.Module]:
        """Return the modules that stay in evaluation mode while the rest train."""
        return []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.kept_in_eval():
            module.eval()
        return self

    def needs_calibration(self) -> bool:
        """Tell whether batch norm's statistics come from views, and must be measured again on whole images."""
        return True
