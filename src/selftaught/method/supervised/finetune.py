"""Fine-tuning: cross-entropy on labelled images, with earlier layers moving less than later ones."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.supervised import cross_entropy, supervised_contrastive
from selftaught.method.base import Job, Method, Settings
from selftaught.method.limits import Between, Share
from selftaught.method.optim import USUAL, Optim
from selftaught.method.trainable import Group
from selftaught.model import Model
from selftaught.nets.norms import BatchNorm
from selftaught.views import Views

MILD = Views(views=1, area=(0.4, 1.0), jitter=0.5, brightness=0.2, contrast=0.2, saturation=0.2)
STRONG = Views(views=1, area=(0.5, 1.0), jitter=0.8, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1, grey=0.1)
CONTRASTIVE_TEMPERATURE = 0.1  # the paper's, https://arxiv.org/abs/2004.11362


@dataclass(frozen=True)
class FinetuneSettings(Settings):
    """These settings say how much of a pretrained network is kept, and how quickly each part moves."""

    head_layer: Annotated[int, Between(0)] = 0  # layers of the projection head to keep under the classifier
    layer_decay: Share = 1.0  # each block's rate, as a share of the next one's
    freeze_norm: bool = False  # keep batch norm's statistics, which weights from elsewhere depend on
    label_smoothing: Share = 0.1
    # The share of the loss that pulls a class's features together (SupCon); the rest is the classifier's.
    contrastive_share: Annotated[float | None, Between(0, 0.99)] = None


class Finetune(Method):
    """Fine-tuning trains the backbone and a classifier on labelled images."""

    name = "finetune"
    summary = "Train the whole network on labels, starting from a linear probe."
    paper = "https://arxiv.org/abs/2006.10029"
    epochs = 30
    settings: FinetuneSettings

    def __init__(self, model: Model, settings: FinetuneSettings) -> None:
        super().__init__(model, settings)
        has_classes = self.name == Finetune.name  # the subclasses have other targets
        require(has_classes or not settings.contrastive_share, f"{self.name} has no use for contrastive_share.")

    @classmethod
    def defaults(cls, job: Job) -> FinetuneSettings:
        batch = job.batch(32 if job.images < 2000 else 128)
        if job.start == "trained" or job.needs_low_lr:
            optim = Optim("adamw", lr=1e-4, weight_decay=0.01, warmup=0.1)
            return FinetuneSettings(MILD, optim, batch, layer_decay=0.85, freeze_norm=job.start == "trained")
        if job.start == "adapted":
            return FinetuneSettings(STRONG, replace(USUAL["muon"], lr=0.003), batch, layer_decay=0.85)
        return FinetuneSettings(STRONG, USUAL["muon"], batch)

    def encode(self, views: list[Tensor]) -> Any:
        """Return the class scores, and the features that the classifier read."""
        features = self.model.head(self.model(views[0]))
        outputs = self.model.classifier(features), features
        return tuple(rows.unflatten(0, (self.settings.augment.views, -1)) for rows in outputs)

    def loss(self, outputs: Any, batch: Batch, progress: Tensor) -> Tensor:
        logits, features = outputs
        loss = self.label_loss(logits, batch)
        if not (share := self.settings.contrastive_share):
            return loss
        labels = batch["labels"].repeat(len(features))
        return torch.lerp(loss, supervised_contrastive(features.flatten(0, 1), labels, CONTRASTIVE_TEMPERATURE), share)

    def label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the cross-entropy of class scores (views, batch, classes)."""
        return cross_entropy(logits.flatten(0, 1), batch["labels"].repeat(len(logits)), self.settings.label_smoothing)

    def groups(self) -> list[Group]:
        decay = self.settings.layer_decay
        last_first = enumerate(reversed(blocks(self.model.backbone)))
        backbone, heads = super().groups()
        return [*(Group(block, backbone.rate * decay**n, start=backbone.start) for n, block in last_first), heads]

    def kept_in_eval(self) -> list[nn.Module]:
        return [part for part in self.model.modules() if self.settings.freeze_norm and isinstance(part, BatchNorm)]

    def needs_calibration(self) -> bool:
        return not self.settings.freeze_norm


def blocks(net: nn.Module) -> list[list[nn.Parameter]]:
    """Group the trainable parameters by numbered block (`layer2.1`, `blocks.7`), from input to output.

    timm's `group_matcher` cannot serve: only its own models have one, and it splits them elsewhere.
    """

    def block(item: tuple[str, nn.Parameter]) -> str:
        return match[0] if (match := re.match(r"(.*?\.)??\d+\.(blocks\.\d+\.)?", item[0])) else ""

    trainable = (item for item in net.named_parameters() if item[1].requires_grad)
    return [[parameter for _, parameter in items] for _, items in itertools.groupby(trainable, block)]
