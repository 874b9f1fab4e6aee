"""What the training loop needs of anything that it trains. That knows nothing of devices, precision or files."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.method.optim import Optim
from selftaught.model import Model
from selftaught.views import Dice


class Group(NamedTuple):
    """A group holds parameters that share a learning rate."""

    parameters: list[nn.Parameter]
    rate: float = 1.0  # share of the optimiser's rate
    scheduled: bool = True  # or else that rate stays constant
    start: float = 0.0  # the share of the run that passes before they move


class Phase(NamedTuple):
    """A phase is one update within a step. An adversarial method has two, with separate weights and optimisers."""

    name: str  # of its loss in the metrics
    groups: list[Group]
    optim: Optim
    encode: Callable[[list[Tensor]], Any]
    loss: Callable[[Any, Batch, Tensor], Tensor]


class Trainable(nn.Module):
    """The training loop calls `views`, `encode`, `loss` and `commit` on a trainable, in that order, each step.

    Keep all state in parameters and buffers, and make schedules functions of `progress`; resuming is then exact.
    """

    name: ClassVar[str]
    summary: ClassVar[str]
    paper: ClassVar[str | None] = None
    task: ClassVar[str | None] = None  # a sentence on how well its own task is solved, with `scores` in braces
    reads: ClassVar[Literal["images", "clips", "text"]] = "images"
    epochs: ClassVar[int] = 100  # when the user gives no budget
    fixed_shapes: bool = True  # and no waiting on the host, so that a step can be compiled and replayed
    shared_norm: bool = True  # on GPUs, batch norm sees the images of all processes
    left_out: Sequence[nn.Module | nn.Parameter] = ()  # parts that `groups` leaves out, such as a teacher
    model: Any  # what the user gets
    settings: Any  # with an `optim` and a `batch_size`

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Make all that `encode` needs from a batch. Draw every random number from `dice`."""
        raise NotImplementedError

    def encode(self, views: list[Tensor]) -> Any:
        """Map views to one or more tensors (views, batch, ...), in mixed precision and without side effects.

        It may be given a part of the batch. The engine joins the parts, from all processes, along the second axis.
        """
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch, progress: Tensor) -> Tensor:
        """Return the whole batch's loss, in fp32 and without side effects. `progress` runs from 0 to 1."""
        raise NotImplementedError

    def commit(self, outputs: Any, batch: Batch, progress: Tensor) -> None:
        """Update queues, banks and teachers in place, once a step, from the first phase's outputs."""

    def measures(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """Return figures to log beside the loss."""
        return {}

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        """Score the method's own `task` on these views, and score its trivial answer too."""
        return {}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        """Return named images (batch, channels, side, side) of the task and its solution, for the report."""
        return {}

    def allocate(self, images: int) -> None:
        """Make the buffers that have a row for each image."""

    def needs_refresh(self, epoch: int) -> bool:
        """Tell whether `refresh` must be called before this epoch."""
        return False

    def refresh(self, features: Tensor, rng: np.random.Generator) -> None:
        """Update buffers from the features (images, width) of all the images, uncropped."""

    def order(self, rng: np.random.Generator) -> np.ndarray | None:
        """Return the items of an epoch in order, or None to leave that to the data source."""
        return None

    def watched(self) -> list[nn.Parameter]:
        """Return the weights whose gradients are monitored for spikes."""
        return []

    def chance(self) -> float | None:
        """Return the loss of an encoder that tells no images apart, if there is such a level."""
        return None

    def phases(self) -> list[Phase]:
        """Return the updates that make up one step."""
        return [Phase("loss", self.groups(), self.settings.optim, self.encode, self.loss)]

    def groups(self) -> list[Group]:
        """Return the parameters to train, grouped by learning rate."""
        return self.all_but(*self.left_out)

    def all_but(self, *others: nn.Module | nn.Parameter) -> list[Group]:
        """Return the trainable weights outside `others` in two groups: those of backbones, then the rest."""
        skipped = {p for other in others for p in (other.parameters() if isinstance(other, nn.Module) else [other])}
        backbone = {p for module in self.modules() if isinstance(module, Model) for p in module.backbone.parameters()}
        trained = [weight for weight in self.parameters() if weight.requires_grad and weight not in skipped]
        optim = self.settings.optim
        return [
            Group(
                [weight for weight in trained if weight in backbone], optim.backbone_rate, start=optim.backbone_start
            ),
            Group([weight for weight in trained if weight not in backbone]),
        ]
