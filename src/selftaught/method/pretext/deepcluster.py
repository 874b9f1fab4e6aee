"""DeepCluster: cluster the features, and learn to tell every image's cluster from a crop of it.

By default k-means follows the projections that training computes anyway, as in DeepCluster v2, and moves at every step.
With `cluster_every`, it clusters the features of a pass over all images, as in the first paper.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch, evenly_by_class
from selftaught.errors import require
from selftaught.losses.supervised import cross_entropy
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between, Temperature
from selftaught.method.pretext.base import Outputs, Pretext, PretextSettings
from selftaught.method.pretext.clustering import RunningKMeans, k_means, whiten
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer
from selftaught.views import Dice


@dataclass(frozen=True)
class DeepClusterSettings(PretextSettings):
    """These settings say how, and how often, DeepCluster clusters the images."""

    clusters: Annotated[int, Between(2, 2**20)]
    pca_width: Annotated[int, Between(2, 2**20)]  # of the vectors that are clustered
    cluster_every: Annotated[int, Between(0, 2**20)] = 0  # epochs between passes over all images; 0 is every step
    memory: Annotated[int, Between(1, 2**20)] = 8  # recent projections that make a cluster, when that is every step
    temperature: Temperature = 0.1  # of the cosines to those clusters
    edges: bool = False  # the backbone reads Sobel edges, now and ever after, so that it cannot cluster by colour

    def __post_init__(self) -> None:
        super().__post_init__()
        compared = self.cluster_every or self.augment.views > 1
        require(compared, "Clustering at every step compares views. Use --set views=2, or --set cluster_every=1.")


class DeepCluster(Pretext):
    """DeepCluster alternates k-means on the features with training a classifier on those clusters."""

    name = "deepcluster"
    summary = "DeepCluster: k-means on the features of training, and a classifier that learns those clusters."
    paper = "https://arxiv.org/abs/1807.05520"
    task = "two crops share a cluster {agreement:.1%} of the time; of different images, {trivial_agreement:.1%}"
    settings: DeepClusterSettings
    answer: nn.Linear | RunningKMeans
    labels: Tensor
    stability: Tensor

    @classmethod
    def defaults(cls, job: Job) -> DeepClusterSettings:
        return DeepClusterSettings(
            augment=replace(scaling.simclr_views(job), area=(0.2 if job.small else 0.14, 1.0)),
            optim=scaling.muon(job),
            batch_size=scaling.batch_for(job, 256),
            clusters=min(3000, max(4, job.images // 128)),
            pca_width=max(2, min(128, job.width // 4, job.images // 8)),
        )

    def __init__(self, model: Model, settings: DeepClusterSettings) -> None:
        super().__init__(model, settings)
        model.preprocessing = replace(model.preprocessing, edges=settings.edges)
        hidden = Layer(min(4096, 2 * model.width))
        if settings.cluster_every:
            model.head = Head(model.width, [hidden])
            self.answer = nn.Linear(hidden.width, settings.clusters)
        else:  # batch norm stands in for the whitening, and the centres are the classifier
            model.head = Head(model.width, [hidden, Layer(settings.pca_width, norm="plain", relu=False)])
            self.answer = RunningKMeans(settings.pca_width, settings.clusters, settings.memory, settings.temperature)

    def allocate(self, images: int) -> None:
        if self.settings.cluster_every:
            self.register_buffer("labels", torch.arange(images) % self.settings.clusters)
            self.register_buffer("stability", torch.zeros(()))

    def needs_refresh(self, epoch: int) -> bool:
        return self.settings.cluster_every > 0 and epoch % self.settings.cluster_every == 0

    def refresh(self, features: Tensor, rng: np.random.Generator) -> None:
        from sklearn.metrics import normalized_mutual_info_score

        assert isinstance(self.answer, nn.Linear)
        labels = k_means(whiten(features, self.settings.pca_width), self.settings.clusters, rng)
        self.stability.fill_(normalized_mutual_info_score(self.labels.cpu(), labels.cpu()))
        self.labels.copy_(labels)
        fresh = rng.normal(0, 0.01, self.answer.weight.shape)  # the old classifier does not fit the new numbering
        self.answer.weight.copy_(torch.from_numpy(fresh))
        self.answer.bias.zero_()

    def order(self, rng: np.random.Generator) -> np.ndarray | None:
        """Draw each of an epoch's clusters equally often, or the network could put every image into one."""
        return evenly_by_class(self.labels.cpu().numpy(), rng) if self.settings.cluster_every else None

    def encode(self, views: list[Tensor]) -> Outputs:
        z = self.model.logits(views[0])
        return self.by_image(self.answer(z), z.detach())

    def targets(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return each view's cluster to learn (views, batch): its image's in the last pass, or else another view's."""
        if self.settings.cluster_every:
            return self.labels[batch["index"]].expand(len(logits), -1)
        return logits.argmax(2).roll(1, 0)

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        return cross_entropy(outputs[0].flatten(0, 1), self.targets(outputs[0], batch).flatten())

    def commit(self, outputs: Outputs, batch: Batch, progress: Tensor) -> None:
        if isinstance(self.answer, RunningKMeans):
            self.answer.update(outputs[1].flatten(0, 1), Dice(batch["seeds"][:1]))

    def measures(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """`stability` is the normalised mutual information between the clusters of the last two passes."""
        right = outputs[0].argmax(2) == self.targets(outputs[0], batch)
        return {"accuracy": right.float().mean()} | (
            {"stability": self.stability} if self.settings.cluster_every else {}
        )

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        other = self.views(batch, Dice(batch["index"] + 2**31))
        first, second = (self.encode(crops)[0][0].argmax(1) for crops in (views, other))
        same = (first[:, None] == second).float()
        return {"agreement": same.diagonal().mean(), "trivial_agreement": same.mean()}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        """Show each image with the two others that are likeliest to be in its cluster."""
        (x,) = views
        scores = self.encode(views)[0].flatten(0, 1).softmax(1)  # (N, clusters)
        ranked = scores[:, scores.argmax(1)].fill_diagonal_(-1).argsort(0, descending=True)
        return {"image": x} | {name: x[rows] for name, rows in zip(("nearest", "next"), ranked, strict=False)}

    def chance(self) -> float:
        return math.log(self.settings.clusters)
