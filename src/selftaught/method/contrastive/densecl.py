"""DenseCL: MoCo v2 for the whole image, and again for each cell of the backbone's last map."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch
from selftaught.errors import require
from selftaught.losses.dictionary import info_nce
from selftaught.losses.vectors import unit
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.contrastive.moco import MoCoV2, in_groups
from selftaught.method.limits import Between, Share
from selftaught.method.memory import Queue, follow, frozen_copy
from selftaught.method.projected import ContrastiveSettings, Projected
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer
from selftaught.nets.stages import output_and_maps
from selftaught.nets.transformers import take


@dataclass(frozen=True)
class DenseCLSettings(ContrastiveSettings):
    """These settings are those of MoCo's queue, and the share of the loss that is taken on cells."""

    negatives: Annotated[int, Between(1, 2**20)]  # in each of the two queues
    teacher_momentum: Share
    dense_share: Share = 0.5
    norm_groups: Annotated[int, Between(2, 64)] = 4  # for shuffled batch norm, as in MoCo


class DenseCL(Projected):
    """DenseCL has each cell of a query's map find the most alike cell of its key's map, among other images' means."""

    name = "densecl"
    summary = "DenseCL: MoCo v2, and the same loss between matching cells of two views' maps. For masks and boxes."
    paper = "https://arxiv.org/abs/2011.09157"
    epochs = 200
    shared_norm = False
    last_blocks = 2
    settings: DenseCLSettings

    @classmethod
    def defaults(cls, job: Job) -> DenseCLSettings:
        moco = MoCoV2.defaults(job)
        return DenseCLSettings(
            augment=moco.augment,
            optim=moco.optim,
            batch_size=moco.batch_size,
            temperature=moco.temperature,
            negatives=scaling.queue_size(job, 1024 if job.small else 65536),  # every cell is compared with each
            teacher_momentum=moco.teacher_momentum,
        )

    def __init__(self, model: Model, settings: DenseCLSettings) -> None:
        super().__init__(model, settings)
        channels, _ = model.map_shapes(self.sides[0])[-1]
        require(not settings.augment.local_views, "densecl has no use for local_views. Leave that setting out.")
        self.dense_head = Head(channels, self.layers())  # on each cell, so its layers are 1x1 convolutions
        self.keys, self.dense_keys = frozen_copy(model), frozen_copy(self.dense_head)
        self.queue, self.dense_queue = (Queue(settings.negatives, settings.output_width) for _ in range(2))

    def layers(self) -> list[Layer]:
        return [Layer(self.hidden_width, norm="none"), Layer(self.settings.output_width, norm="none", relu=False)]

    def project(self, net: Model, dense_head: nn.Module, x: Tensor, shuffled: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images' projections (B, width), and their cells' features and projections (B, cells, ...)."""

        def read(x: Tensor) -> tuple[Tensor, Tensor]:
            x = net.prepare(x).contiguous(memory_format=torch.channels_last)
            features, (last,) = output_and_maps(net.backbone, x, [-1])
            return features, last.flatten(2).mT

        features, cells = in_groups(read, x, self.settings.norm_groups, shuffled)
        return net.head(features), cells, dense_head(cells.flatten(0, 1)).unflatten(0, cells.shape[:2])

    def encode(self, views: list[Tensor]) -> tuple[Tensor, ...]:
        """The first view gives keys and the others queries. A cell's partner is chosen by the backbone's features."""
        first, *others = self.each(views)
        key, key_cells, dense_keys = self.project(self.keys, self.dense_keys, first, shuffled=True)
        parts = zip(*(self.project(self.model, self.dense_head, x, shuffled=False) for x in others), strict=True)
        queries, query_cells, dense_queries = map(list, parts)
        partners = (torch.cat(query_cells, dim=1).detach() @ unit(key_cells).mT).argmax(2)  # (B, cells of all queries)
        dense = torch.cat(dense_queries, dim=1), take(dense_keys, partners), dense_keys.mean(1, keepdim=True)
        return torch.stack(queries), key[None], *(cells.transpose(0, 1) for cells in dense)

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> Tensor:
        queries, key, dense_queries, dense_keys, _ = outputs

        def look_up(queries: Tensor, keys: Tensor, queue: Queue) -> Tensor:
            rows = queries.flatten(0, 1), keys.expand_as(queries).flatten(0, 1), batch["index"].repeat(len(queries))
            return info_nce(*rows, queue.keys, queue.owners, self.settings.temperature)

        whole, dense = look_up(queries, key, self.queue), look_up(dense_queries, dense_keys, self.dense_queue)
        return torch.lerp(whole, dense, self.settings.dense_share)

    def commit(self, outputs: tuple[Tensor, ...], batch: Batch, progress: Tensor) -> None:
        _, (key,), _, _, (mean_dense_key,) = outputs
        follow(self.keys, self.model, self.settings.teacher_momentum)
        follow(self.dense_keys, self.dense_head, self.settings.teacher_momentum)
        self.queue.push(key, batch["index"])
        self.dense_queue.push(mean_dense_key, batch["index"])

    def chance(self) -> float:
        return math.log(1 + self.settings.negatives)
