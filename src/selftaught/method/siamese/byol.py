"""BYOL: predict a slowly moving teacher's projection of another view. There are no negatives."""

from dataclasses import dataclass

from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.siamese import across_views, negative_cosine
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Share
from selftaught.method.memory import follow, frozen_copy, rising
from selftaught.method.optim import Optim
from selftaught.method.projected import Projected, ProjectedSettings, output_rank
from selftaught.model import Model
from selftaught.nets.heads import Layer, predictor


@dataclass(frozen=True)
class BYOLSettings(ProjectedSettings):
    """These settings add the teacher's starting momentum, which rises to 1 over the run."""

    teacher_momentum: Share


class BYOL(Projected):
    """BYOL trains a student to predict its own moving average's projection of another view."""

    name = "byol"
    summary = "BYOL: predict a momentum teacher's projection of another view, without negatives."
    paper = "https://arxiv.org/abs/2006.07733"
    settings: BYOLSettings

    @classmethod
    def defaults(cls, job: Job) -> BYOLSettings:
        batch = scaling.batch_for(job, 4096)
        return BYOLSettings(
            augment=scaling.byol_views(job),
            optim=Optim("lars", scaling.rate_for(batch, 7.2, 4096), weight_decay=1e-6, warmup=0.1),
            batch_size=batch,
            hidden_width=scaling.head_width(job, 4096),
            output_width=256,
            teacher_momentum=scaling.teacher_momentum(job, batch, 0.99),
        )

    def __init__(self, model: Model, settings: BYOLSettings) -> None:
        super().__init__(model, settings)
        self.predictor = predictor(settings.output_width, self.hidden_width)
        self.teacher = frozen_copy(model)

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width), Layer(self.settings.output_width, norm="none", relu=False)]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, Tensor]:
        predictions = self.predictor(self.apart(self.model, views))  # (views, batch, width)
        targets = self.apart(self.teacher, views[:1])  # of the main views only
        return predictions, targets

    def loss(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> Tensor:
        """The loss is the squared distance between unit vectors, 2 - 2 cos, for each of the two directions."""
        return 2 * (2 + 2 * across_views(negative_cosine, *outputs))

    def commit(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> None:
        follow(self.teacher, self.model, rising(self.settings.teacher_momentum, progress))

    def measures(self, outputs: tuple[Tensor, Tensor], batch: Batch) -> dict[str, Tensor]:
        return output_rank(outputs[1][0])
