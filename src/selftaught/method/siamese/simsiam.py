"""SimSiam: predict the projection of another view, and send no gradient through that target. Nothing else is needed."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.siamese import across_views, negative_cosine, soft_cross_entropy
from selftaught.losses.vectors import widen
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between
from selftaught.method.memory import Bank, follow, frozen_copy
from selftaught.method.optim import Optim
from selftaught.method.projected import Projected, ProjectedSettings, output_rank
from selftaught.method.trainable import Group
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer


@dataclass(frozen=True)
class SimSiamSettings(ProjectedSettings):
    """These settings choose among the variants that SimSiam's paper compares."""

    head_layers: Annotated[int, Between(1, 8)] = 3
    stop_gradient: bool = True
    predictor: Literal["constant", "decayed", "frozen", "none"] = "constant"  # the first two are of its rate
    predictor_rate: Annotated[float, Between(0, 1000)] = 1.0  # as a share of lr
    # Batch norm in the heads: in hidden layers; at the projector's output too; at the predictor's too.
    head_norm: Literal["none", "hidden", "projector", "all"] = "projector"
    similarity: Literal["cosine", "cross-entropy"] = "cosine"
    symmetric: bool = True  # or else each first view of two predicts the second; views=4 samples that twice
    alternation: Annotated[int, Between(1, 2**31)] = 1  # steps between refreshes of the network that makes the targets
    target_momentum: Annotated[float, Between(0, 0.999)] = 0.0  # of a moving average of each image's targets

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.symmetric or self.all_views % 2 == 0, "symmetric=false pairs the views. Make their number even.")
        averaged = self.target_momentum and self.similarity != "cosine"
        require(not averaged, "target_momentum averages directions, so it needs similarity=cosine.")


class SimSiam(Projected):
    """SimSiam predicts each view's projection from another view, with one network and a stop-gradient."""

    name = "simsiam"
    summary = "SimSiam: a predictor and a stop-gradient, with no negatives and no teacher."
    paper = "https://arxiv.org/abs/2011.10566"
    settings: SimSiamSettings
    steps: Tensor

    @classmethod
    def defaults(cls, job: Job) -> SimSiamSettings:
        usual = 64 if job.small else 512
        batch = scaling.batch_for(job, usual)
        lr = scaling.rate_for(batch, 0.1, usual)
        return SimSiamSettings(
            augment=scaling.moco_views(job),
            optim=Optim("sgd", lr, weight_decay=5e-4 if job.small else 1e-4, warmup=0.0, decay_all=True),
            batch_size=batch,
            output_width=min(2048, 2 * job.width),
            head_layers=2 if job.small else 3,
            predictor_rate=10.0 if job.small else 1.0,  # a predictor that lags lets most dimensions collapse
        )

    def __init__(self, model: Model, settings: SimSiamSettings) -> None:
        super().__init__(model, settings)
        width = settings.output_width
        narrow = Layer(max(1, width // 4), norm="none" if settings.head_norm == "none" else "learned")
        last = Layer(width, norm="learned" if settings.head_norm == "all" else "none", relu=False)
        self.predictor: nn.Module = Head(width, [] if settings.predictor == "none" else [narrow, last])
        if settings.alternation > 1:
            self.earlier = frozen_copy(model)
            self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def layers(self) -> list[Layer]:
        norm = self.settings.head_norm
        hidden = Layer(self.hidden_width, norm="none" if norm == "none" else "learned")
        last = Layer(self.settings.output_width, norm="plain" if norm in ("projector", "all") else "none", relu=False)
        return [hidden] * (self.settings.head_layers - 1) + [last]

    def allocate(self, images: int) -> None:
        if self.settings.target_momentum:
            self.bank = Bank(images, self.settings.output_width)

    def groups(self) -> list[Group]:
        groups = self.all_but(self.predictor)
        if self.settings.predictor != "frozen":
            scheduled = self.settings.predictor == "decayed"
            groups.append(Group(list(self.predictor.parameters()), self.settings.predictor_rate, scheduled))
        return groups

    def encode(self, views: list[Tensor]) -> tuple[Tensor, Tensor]:
        z = self.apart(self.model, views)
        targets = self.apart(self.earlier, views) if self.settings.alternation > 1 else z
        return self.predictor(z), targets.detach() if self.settings.stop_gradient else targets

    def loss(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> Tensor:
        def distance(p: Tensor, z: Tensor) -> Tensor:
            if self.settings.similarity == "cross-entropy":
                return soft_cross_entropy(p, widen(z).softmax(1))
            momentum = self.settings.target_momentum
            return negative_cosine(p, self.bank.blend(batch["index"], z, momentum) if momentum else z)

        predictions, targets = outputs
        if self.settings.symmetric:
            return across_views(distance, predictions, targets[: self.settings.augment.views])
        return torch.stack(list(map(distance, predictions[::2], targets[1::2]))).mean()

    def commit(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> None:
        if self.settings.target_momentum:
            self.bank.update(batch["index"], outputs[1][1], self.settings.target_momentum)
        if self.settings.alternation > 1:
            keep = self.steps.add_(1) % self.settings.alternation > 0  # or else copy the weights
            follow(self.earlier, self.model, momentum=keep.float())

    def measures(self, outputs: tuple[Tensor, Tensor], batch: Batch) -> dict[str, Tensor]:
        return output_rank(outputs[1][0])
