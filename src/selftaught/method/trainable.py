"""What the training loop needs of anything that it trains. That knows nothing of devices, precision or files."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.method.optim import Optim
from selftaught.model import Model
from selftaught.views import Dice


class Group(NamedTuple):
    parameters: list[nn.Parameter]
    rate: float = 1.0  # share of the optimiser's rate
    scheduled: bool = True  # or else that rate stays constant


class Phase(NamedTuple):
    """One update within a step. An adversarial method has two, each with its own parameters and optimiser."""

    name: str  # of its loss in the metrics
    groups: list[Group]
    optim: Optim
    encode: Callable[[list[Tensor]], Any]
    loss: Callable[[Any, Batch, Tensor], Tensor]


class Trainable(nn.Module):
    """Keep all state in parameters and buffers, and make schedules functions of `progress`; resuming is then exact."""

    name: ClassVar[str]
    summary: ClassVar[str]
    paper: ClassVar[str | None] = None
    task: ClassVar[str | None] = None  # a sentence on how well its own task is solved, with `scores` in braces
    reads: ClassVar[Literal["images", "clips", "text"]] = "images"
    epochs: ClassVar[int] = 100  # when the user gives no budget
    fixed_shapes: bool = True  # and no waiting on the host, so that a step can be compiled and replayed
    shared_norm: bool = True  # on GPUs, batch norm sees the images of all processes
    model: Any  # what the user gets
    settings: Any  # with an `optim` and a `batch_size`

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """All that `encode` needs. Whatever is random comes from the `dice`."""
        raise NotImplementedError

    def encode(self, views: list[Tensor]) -> Any:
        """Views to outputs, in mixed precision and without side effects: a tensor (views, batch, ...), or a tuple.

        It may be given a part of the batch. The engine joins the parts, from all processes, along the second axis.
        """
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch, progress: Tensor) -> Tensor:
        """A pure function of the whole batch, in fp32. `progress` runs from 0 to 1."""
        raise NotImplementedError

    def commit(self, outputs: Any, batch: Batch, progress: Tensor) -> None:
        """Update queues, banks and teachers in place, once a step, from the first phase's outputs."""

    def measures(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """Figures to log beside the loss."""
        return {}

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        """How well the `task` is solved on these views, and how well by the trivial answer."""
        return {}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        """Named images (batch, channels, side, side) that show the task and the network's answer, for the report."""
        return {}

    def allocate(self, images: int) -> None:
        """Make the buffers that have a row for each image."""

    def needs_refresh(self, epoch: int) -> bool:
        """Whether `refresh` is called before this epoch."""
        return False

    def refresh(self, features: Tensor, rng: np.random.Generator) -> None:
        """Update buffers from the features of every image, whole."""

    def order(self, rng: np.random.Generator) -> np.ndarray | None:
        """The items of an epoch, if they are not the source's own."""
        return None

    def watched(self) -> list[nn.Parameter]:
        """Weights whose gradients are monitored for spikes."""
        return []

    def chance(self) -> float | None:
        """The loss of an encoder that tells nothing apart, if there is such a level."""
        return None

    def phases(self) -> list[Phase]:
        return [Phase("loss", self.groups(), self.settings.optim, self.encode, self.loss)]

    def groups(self) -> list[Group]:
        return self.all_but()

    def all_but(self, *others: nn.Module | nn.Parameter) -> list[Group]:
        """The trainable weights outside `others`: those of backbones, then the rest."""
        left_out = {p for other in others for p in (other.parameters() if isinstance(other, nn.Module) else [other])}
        backbone = {p for module in self.modules() if isinstance(module, Model) for p in module.backbone.parameters()}
        trained = [
            parameter for parameter in self.parameters() if parameter.requires_grad and parameter not in left_out
        ]
        return [
            Group([parameter for parameter in trained if parameter in backbone], self.settings.optim.backbone_rate),
            Group([parameter for parameter in trained if parameter not in backbone]),
        ]
