"""Fine-tuning for segmentation and for detection."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.data.labels.masks import IGNORED
from selftaught.errors import require
from selftaught.losses.vectors import widen
from selftaught.method.base import Job
from selftaught.method.optim import Optim
from selftaught.method.supervised.finetune import MILD, Finetune, FinetuneSettings
from selftaught.model import Model
from selftaught.model.dense import Detector, Segmenter
from selftaught.model.task_nets import Options
from selftaught.views import Dice, unit_range
from selftaught.views.geometry import Boxes
from selftaught.views.targets import move_boxes, move_masks


@dataclass(frozen=True)
class DenseSettings(FinetuneSettings):
    """These settings refuse the augmentations that masks and boxes cannot follow."""

    binary: bool = False  # every value of a mask but 0 is one class, as when the values number the objects

    def __post_init__(self) -> None:
        super().__post_init__()
        augment = self.augment
        plain = augment.views == 1 and not (augment.rotation or augment.autoaugment or self.head_layer)
        require(plain, "Masks and boxes take one view, and no rotation, autoaugment or head_layer.")


class Dense(Finetune):
    """A dense task fine-tunes on targets that have places, and so must move with each crop."""

    epochs = 50
    settings: DenseSettings
    task_class: type[Segmenter] | type[Detector]

    def __init__(self, model: Model, settings: DenseSettings, classes: tuple[str, ...]) -> None:
        super().__init__(model, settings)
        self.options = Options(model.preprocessing.size, classes=classes)
        self.task_net = self.task_class(model, self.options)

    @classmethod
    def defaults(cls, job: Job) -> DenseSettings:
        """The new layers learn quickly, and a trained backbone gently."""
        rate = 1.0 if job.start == "random" else 0.2
        optim = Optim("adamw", lr=1e-3, weight_decay=0.05, warmup=0.1, backbone_rate=rate)
        augment = replace(MILD, area=(0.5, 1.0))
        return DenseSettings(augment, optim, job.batch(8), freeze_norm=job.start == "trained", label_smoothing=0.0)

    def crop(self, batch: Batch, dice: Dice) -> tuple[Tensor, Boxes, Tensor]:
        """Return the views, where each was cropped, and whether each was transposed."""
        augment = self.settings.augment
        x = augment.move(unit_range(batch["images"]), batch["aspect"], dice, augment.area, self.options.side)
        crops, transposed = augment.place(batch["aspect"], Dice(dice.seeds), augment.area)  # the same draws again
        return augment.distort(x, dice), crops, transposed


class Segment(Dense):
    """Segmentation trains a class for every pixel, by cross-entropy."""

    name = "segment"
    summary = "A class for every pixel, by a feature pyramid and torchvision's FCN head."
    task_net: Segmenter
    task_class = Segmenter

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        x, crops, transposed = self.crop(batch, dice)
        return [x, move_masks(batch["targets"], crops, transposed, self.options.side).long()]

    def encode(self, views: list[Tensor]) -> Tensor:
        """Return (2, batch): each image's summed loss, and its number of labelled pixels."""
        x, masks = views
        smoothing = self.settings.label_smoothing
        scores = widen(self.task_net(x, x.shape[2:]))
        losses = F.cross_entropy(scores, masks, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
        return torch.stack([losses, masks != IGNORED]).sum((2, 3))

    def loss(self, outputs: Tensor, batch: Batch, progress: Tensor) -> Tensor:
        return outputs[0].sum() / outputs[1].sum().clamp(min=1)


class Detect(Dense):
    """Detection trains boxes and their classes, by FCOS's losses."""

    name = "detect"
    summary = "Boxes, by a feature pyramid and torchvision's FCOS head."
    fixed_shapes = False  # torchvision matches each image's own number of boxes
    task_net: Detector
    task_class = Detector

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        x, crops, transposed = self.crop(batch, dice)
        return [x, move_boxes(batch["targets"], crops, transposed)]

    def encode(self, views: list[Tensor]) -> Any:
        return tuple(tensor[None] for tensor in (*self.task_net(views[0]), views[1]))

    def loss(self, outputs: Any, batch: Batch, progress: Tensor) -> Tensor:
        return self.task_net.loss([output[0] for output in outputs[:-1]], outputs[-1][0])
