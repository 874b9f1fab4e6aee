"""DeepCluster: each epoch, cluster the features, and then learn to tell every image's cluster from a crop of it."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch, evenly_by_class
from selftaught.losses.supervised import cross_entropy
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import Outputs, Pretext, PretextSettings
from selftaught.method.pretext.clustering import k_means, whiten
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer
from selftaught.views import Dice, Views


@dataclass(frozen=True)
class DeepClusterSettings(PretextSettings):
    """These settings say how, and how often, DeepCluster clusters the images."""

    clusters: Annotated[int, Between(2, 2**20)]
    pca_width: Annotated[int, Between(2, 2**20)]
    cluster_every: Annotated[
        int, Between(1, 2**20)
    ]  # epochs; a small set's epoch is too short for the classifier, which starts anew each time
    edges: bool = True  # the backbone reads Sobel edges, now and ever after, or it would cluster by colour


class DeepCluster(Pretext):
    """DeepCluster alternates k-means on the features with training a classifier on those clusters."""

    name = "deepcluster"
    summary = "DeepCluster: k-means on whitened features each epoch, and a classifier that learns those clusters."
    paper = "https://arxiv.org/abs/1807.05520"
    task = "two crops share a cluster {agreement:.1%} of the time; of different images, {trivial_agreement:.1%}"
    settings: DeepClusterSettings
    labels: Tensor
    stability: Tensor

    @classmethod
    def defaults(cls, job: Job) -> DeepClusterSettings:
        batch = scaling.batch_for(job, 256)
        return DeepClusterSettings(
            augment=Views(views=1, area=(0.25 if job.small else 0.08, 1.0)),
            optim=Optim("sgd", lr=0.05, weight_decay=1e-5, warmup=0.0, schedule="constant"),
            batch_size=batch,
            cluster_every=math.ceil(100 * batch / job.images),
            clusters=min(10_000, max(4, job.images // 128)),
            pca_width=max(2, min(256, job.width // 8, job.images // 8)),
        )

    def __init__(self, model: Model, settings: DeepClusterSettings) -> None:
        super().__init__(model, settings)
        model.preprocessing = replace(model.preprocessing, edges=settings.edges)
        model.head = Head(model.width, [Layer(min(4096, 2 * model.width))])
        self.answer = nn.Linear(model.head.width, settings.clusters)

    def allocate(self, images: int) -> None:
        self.register_buffer("labels", torch.arange(images) % self.settings.clusters)
        self.register_buffer("stability", torch.zeros(()))

    def needs_refresh(self, epoch: int) -> bool:
        return epoch % self.settings.cluster_every == 0

    def refresh(self, features: Tensor, rng: np.random.Generator) -> None:
        from sklearn.metrics import normalized_mutual_info_score

        labels = k_means(whiten(features, self.settings.pca_width), self.settings.clusters, rng)
        self.stability.fill_(normalized_mutual_info_score(self.labels.cpu(), labels.cpu()))
        self.labels.copy_(labels)
        fresh = rng.normal(0, 0.01, self.answer.weight.shape)  # the old classifier does not fit the new numbering
        self.answer.weight.copy_(torch.from_numpy(fresh))
        self.answer.bias.zero_()

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Draw each cluster equally often, or the network could put every image into one."""
        return evenly_by_class(self.labels.cpu().numpy(), rng)

    def encode(self, views: list[Tensor]) -> Outputs:
        return self.by_image(self.answer(self.model.logits(views[0])))

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        return cross_entropy(outputs[0].flatten(0, 1), self.labels[batch["index"]].repeat(len(outputs[0])))

    def measures(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """`stability` is the normalised mutual information between this epoch's clusters and the last's."""
        right = outputs[0].argmax(2) == self.labels[batch["index"]]
        return {"accuracy": right.float().mean(), "stability": self.stability}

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
