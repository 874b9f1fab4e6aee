"""A model of good images: a bank of their patches, from which an anomaly's patches lie far.

The idea is PatchCore's (https://arxiv.org/abs/2106.08265), on DINOv2's patches as in https://arxiv.org/abs/2405.14529.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.data.files import Files
from selftaught.data.inputs import ImagePaths, as_files
from selftaught.data.pixels import Shape
from selftaught.devices import pick_device
from selftaught.model.answers import Answers, Embeddings
from selftaught.model.folder import saved_record
from selftaught.model.network import AT_ONCE, Model, weights_digest
from selftaught.model.patches import patch_maps, smoothed, through_cache
from selftaught.model.task_nets import Options, TaskNet, load_task_net
from selftaught.nets.backbones import undisturbed

GOOD, ANOMALY = "good", "anomaly"
DEPTHS = (0.6, 0.8)  # of the backbone; earlier stages see only texture, and the last ones only meaning
HOTTEST = 3  # patches whose mean is the score: a number and not a share, so that a small defect in a large image counts
QUERIES = 512  # patches of each image that meet the bank at once


@dataclass(frozen=True)
class Anomalies(Answers):
    """These hold each image's score, which is higher the less it is like the good images, and its heat map."""

    scores: np.ndarray  # (N,)
    heat: np.ndarray  # (N, rows, columns): a score for each patch, on a grid that spans the whole image
    threshold: float  # above which an image is an anomaly

    @property
    def labels(self) -> list[str]:
        """This is "good" or "anomaly" for each image."""
        return [ANOMALY if score > self.threshold else GOOD for score in self.scores]

    @property
    def uncertainty(self) -> np.ndarray:
        """This is 1 at the threshold, and falls to either side."""
        return np.minimum(self.scores, self.threshold) / np.maximum(self.scores, self.threshold)

    def counts(self) -> Counter[str]:
        return Counter(self.labels)

    def _own_columns(self) -> dict[str, Any]:
        return {"label": self.labels, "score": self.scores.astype(float).round(6).tolist()}


class AnomalyModel(TaskNet):
    """An anomaly model scores each patch of an image by its cosine distance from the nearest patch in the bank.

    It reads the image as `options.tiles` by as many tiles, each of the size that `net` reads.
    """

    kind = "anomaly model"
    classes = GOOD, ANOMALY
    centre: Tensor
    bank: Tensor
    threshold: Tensor

    def __init__(self, net: Model, options: Options) -> None:
        super().__init__(net, options)
        tile = torch.zeros(1, net.architecture.channels, *net.preprocessing.input_shape, device=net.device)
        with undisturbed(net):
            _, width, rows, columns = self._tile_maps(tile, False).shape
        self.grid = rows * options.tiles, columns * options.tiles
        self.register_buffer("centre", tile.new_zeros(width))
        self.register_buffer("bank", tile.new_zeros(options.bank, width))  # unit vectors about the centre
        self.register_buffer("threshold", tile.new_zeros(()))

    @property
    def input_shape(self) -> Shape:
        height, width = self.net.preprocessing.input_shape
        return height * self.options.tiles, width * self.options.tiles

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Answer for images (B, C, *input_shape) from 0 to 1. The label is an index into `classes`."""
        heat = self.heat(self.patches(images))
        score = score_of(heat)
        return {"label": (score > self.threshold).long(), "score": score, "heat": heat}

    def patches(self, x: Tensor, narrow: bool = False) -> Tensor:
        """Return the features (B, patches, width) of the images, row by row, each blended with its neighbours."""
        count = self.options.tiles
        tiles = x.unflatten(3, (count, -1)).unflatten(2, (count, -1))  # (B, C, count, height, count, width)
        maps = self._tile_maps(tiles.permute(0, 2, 4, 1, 3, 5).flatten(0, 2), narrow)
        maps = maps.unflatten(0, (-1, count, count)).permute(0, 3, 1, 4, 2, 5)
        return smoothed(maps.flatten(4).flatten(2, 3)).flatten(2).mT

    def heat(self, patches: Tensor) -> Tensor:
        """Return the heat maps (B, *grid) of images with these patches."""
        directions = F.normalize(patches - self.centre, dim=2)
        nearest = torch.cat([(part @ self.bank.T).amax(2) for part in directions.split(QUERIES, dim=1)], dim=1)
        return heat_of(nearest, self.grid)

    def embed_patches(self, parts: Sequence[Files]) -> Iterator[Embeddings]:
        """Yield the flattened `patches` of each part of some files, through the feature cache."""
        width = math.prod(self.grid) * len(self.centre)
        name = f"patches {self.options.stages}"
        return through_cache(self.net, parts, self._patches_of_files, width, name, self.input_shape)

    def predict(self, images: ImagePaths) -> Anomalies:
        """Score a folder, a file or a list of files."""
        files = as_files(images)
        name = f"heat {self.options.stages} {weights_digest(self, 'bank', 'centre')}"
        width = math.prod(self.grid)
        (found,) = through_cache(self.net, [files], self._heat_of_files, width, name, self.input_shape)
        is_list = not isinstance(images, str | Path | Files)  # its answers must line up with its items
        found = found.require_all(files) if is_list else found.require_some()
        heat = found.vectors.reshape(-1, *self.grid)
        scores = torch.cat([score_of(part) for part in torch.from_numpy(heat).split(AT_ONCE)])
        return Anomalies(found.files, scores.numpy(), heat, self.threshold.item())

    def _patches_of_files(self, x: Tensor) -> Tensor:
        return self.patches(x, self.net.narrow)

    def _heat_of_files(self, x: Tensor) -> Tensor:
        return self.heat(self._patches_of_files(x))

    def _tile_maps(self, x: Tensor, narrow: bool) -> Tensor:
        """Add up the stages' maps. That keeps about as much as joining them does, at half the width."""
        maps = patch_maps(self.net, x, self.options.stages, narrow)
        width = max(each.shape[1] for each in maps)
        return torch.stack([F.pad(each, (0, 0, 0, 0, 0, width - each.shape[1])) for each in maps]).sum(0)


def load_anomaly_model(path: Any, backbone: str | nn.Module | None, device: str | None) -> AnomalyModel:
    """Load the anomaly model in a run folder. One on your own module needs that `backbone` again."""
    folder = Path(path).expanduser()
    saved_record(folder)  # refuses a run that is not finished
    return load_task_net(folder, [AnomalyModel], backbone, pick_device(device))


def heat_of(cosines: Tensor, grid: Shape) -> Tensor:
    """Turn each patch's cosine (B, patches) with its match in a bank into heat maps (B, *grid)."""
    return smoothed((1 - cosines).clamp(min=0).unflatten(1, (1, *grid)))[:, 0]


def score_of(heat: Tensor) -> Tensor:
    """Return the scores (B,) of images with these heat maps."""
    patches = heat.flatten(1)
    return patches.topk(min(HOTTEST, patches.shape[1])).values.mean(1)
