"""MoCo: a query must find its key among the keys of earlier batches, which a slowly moving encoder made."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.losses.dictionary import info_nce
from selftaught.losses.siamese import across_views
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between, Share
from selftaught.method.memory import Queue, follow, frozen_copy
from selftaught.method.projected import Banked, ContrastiveSettings
from selftaught.model import Model
from selftaught.nets.backbones import with_layer_norm
from selftaught.nets.heads import Layer


@dataclass(frozen=True)
class MoCoSettings(ContrastiveSettings):
    """These settings choose where MoCo's keys come from, and what its batch norm sees."""

    negatives: Annotated[int, Between(1, 2**20)]  # in the queue, or sampled from the bank
    teacher_momentum: Share
    head: Literal["linear", "nonlinear"] = "linear"
    # Where keys come from. The last two train end to end on the batch, with one encoder or with two.
    dictionary: Literal["queue", "bank", "batch", "two-encoders"] = "queue"
    batch_norm: Literal["shuffled", "local", "global", "layer"] = "shuffled"  # the last swaps it for layer norm
    norm_groups: Annotated[int, Between(2, 64)] = 4  # in each process; they stand in for the paper's GPUs
    symmetric: bool = False  # every main view gives keys, not just the first


def in_groups(net: Callable[[Tensor], Sequence[Tensor]], x: Tensor, groups: int, shuffled: bool) -> list[Tensor]:
    """Pass `x` one group at a time. Batch norm would give away a query and a key that had the same group."""
    groups = max(1, min(groups, len(x) // 2))
    places = torch.arange(len(x), device=x.device)
    order = (places % groups).argsort(stable=True) if shuffled else places
    outputs = zip(*(net(x[part]) for part in order.tensor_split(groups)), strict=True)
    return [torch.cat(parts)[order.argsort()] for parts in outputs]


class MoCoV1(Banked):
    """MoCo v1 contrasts each query with its own key and a queue of older keys, all from a momentum encoder."""

    name = "moco-v1"
    summary = "MoCo v1: a momentum encoder, a queue of negatives and shuffled batch norm."
    paper = "https://arxiv.org/abs/1911.05722"
    epochs = 200
    settings: MoCoSettings

    @classmethod
    def defaults(cls, job: Job) -> MoCoSettings:
        batch = scaling.batch_for(job, 256)
        return MoCoSettings(
            augment=scaling.INSTDISC_VIEWS,
            optim=scaling.stepped_sgd(0.03 * min(1, batch / 128), 5e-4 if job.small else 1e-4),
            batch_size=batch,
            temperature=0.1 if job.small else 0.07,
            negatives=scaling.queue_size(job, 65536),
            teacher_momentum=scaling.teacher_momentum(job, batch, 0.999),
        )

    def __init__(self, model: Model, settings: MoCoSettings) -> None:
        super().__init__(model, settings)
        self.has_bank = settings.dictionary == "bank"
        self.shared_norm = settings.batch_norm in ("global", "layer")
        if settings.batch_norm == "layer":
            model.architecture = replace(model.architecture, layer_norm=True)
            model.backbone = with_layer_norm(model.backbone)
        if settings.dictionary == "queue":
            self.keys = frozen_copy(model)
            self.queue = Queue(settings.negatives, settings.output_width)
        elif settings.dictionary == "two-encoders":
            self.keys = copy.deepcopy(model)

    def layers(self) -> list[Layer]:
        hidden = [Layer(self.hidden_width, norm="none")] * (self.settings.head == "nonlinear")
        return [*hidden, Layer(self.settings.output_width, norm="none", relu=False)]

    def encode(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        """Return the queries, and the keys unless the bank holds them, each (views, batch, width)."""
        settings = self.settings
        each = self.each(views)
        query_views = each if settings.symmetric else each[1:]
        key_views = each[: settings.augment.views] if settings.symmetric else each[:1]

        queries = torch.stack([self.project(self.model, x) for x in query_views])
        if self.has_bank:
            return (queries,)
        key_encoder = self.model if settings.dictionary == "batch" else self.keys
        keys = torch.stack([self.project(key_encoder, x, settings.batch_norm == "shuffled") for x in key_views])
        return queries, keys

    def project(self, net: Model, x: Tensor, shuffled: bool = False) -> Tensor:
        """Project `x` in the groups that its batch norm is to see."""
        groups = 1 if self.shared_norm else self.settings.norm_groups
        return in_groups(lambda part: [net.logits(part)], x, groups, shuffled)[0]

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> Tensor:
        settings = self.settings
        index = batch["index"]
        queries = outputs[0]

        def look_up(query: Tensor, key: Tensor) -> Tensor:
            negatives = key, index
            if settings.dictionary == "queue":
                negatives = self.queue.keys, self.queue.owners
            elif self.has_bank:
                negatives = self.bank.sample(settings.negatives, batch["seeds"])
            return info_nce(query, key, index, *negatives, settings.temperature)

        if settings.symmetric and not self.has_bank:
            return across_views(look_up, queries, outputs[1])
        key = self.bank.rows[index] if self.has_bank else outputs[1][0]
        return torch.stack([look_up(query, key) for query in queries]).mean()

    def commit(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> None:
        if self.settings.dictionary == "queue":
            follow(self.keys, self.model, self.settings.teacher_momentum)
            self.queue.push(outputs[1].flatten(0, 1), batch["index"].repeat(len(outputs[1])))
        elif self.has_bank:
            self.bank.update(batch["index"], outputs[0][0], momentum=0.5)

    def chance(self) -> float:
        stored = self.settings.dictionary in ("queue", "bank")
        return math.log(1 + self.settings.negatives if stored else self.settings.batch_size)


class MoCoV2(MoCoV1):
    """MoCo v2 is v1 with other defaults: a non-linear head, stronger views and a cosine schedule."""

    name = "moco-v2"
    summary = "MoCo v2: v1 with a non-linear head, stronger views and a cosine schedule."
    paper = "https://arxiv.org/abs/2003.04297"

    @classmethod
    def defaults(cls, job: Job) -> MoCoSettings:
        v1 = super().defaults(job)
        optim = replace(v1.optim, schedule="cosine")
        return replace(v1, augment=scaling.moco_views(job), optim=optim, temperature=0.2, head="nonlinear")
