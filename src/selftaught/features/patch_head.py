"""Segmentation from a handful of masks: ridge regression from a frozen encoder's patches to the classes in them."""

import copy
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import Files, sample_rows
from selftaught.features.ridge import Ridge
from selftaught.model import Model
from selftaught.model.dense import PatchSegmenter
from selftaught.model.patches import stages_at, through_cache
from selftaught.model.task_nets import Options

DEPTHS = (0.5, 0.75, 1.0)  # of the backbone
MOST_PATCHES = 2**14  # of all the images together
PENALTY = 2.0  # for patches of about unit length


class MaskedPatches:
    """The patches of some images, each with the share of its pixels that each class has.

    `mask_of` gives the classes (H, W) of the image with that number. A value beyond `classes` does not count.
    """

    def __init__(
        self, model: Model, files: Files, mask_of: Callable[[int], np.ndarray], classes: tuple[str, ...]
    ) -> None:
        size = model.preprocessing.size
        self.blank = PatchSegmenter(model, Options(size, classes=classes, stages=stages_at(model, DEPTHS))).eval()
        width, *grid = self.blank.map_shape
        name = f"patch maps {self.blank.options.stages}"
        parts = [files.take(np.array([row])) for row in range(len(files))]  # so that only a sample of each is held
        each_image = through_cache(model, parts, self.blank.patches, width * math.prod(grid), name, (size, size))
        self.features: list[Tensor] = []  # each (patches, width)
        self.shares: list[Tensor] = []  # each (patches, classes)
        for row, (part, found) in enumerate(zip(parts, each_image, strict=True)):
            shares = _shares(mask_of(row), len(classes), grid)
            kept = _sample(shares, max(1, MOST_PATCHES // len(files)))
            self.features.append(torch.from_numpy(found.require_all(part).vectors).view(width, -1).T[kept])
            self.shares.append(shares[kept])

    def head(self, rows: np.ndarray) -> PatchSegmenter:
        """Fit a segmenter to the images with these numbers. It shares its backbone with the model."""
        features, shares = (torch.cat([parts[row] for row in rows]) for parts in (self.features, self.shares))
        mean = features.mean(0)
        scale = features.var(0, correction=0).sum().sqrt() + 1e-6
        # Unweighted, small things shrink; with every class weighing the same, they swell. The root lies between.
        weighted = shares / shares.sum(0).clamp(min=1e-6).sqrt()
        weights = weighted.sum(1).clamp(min=1e-12)
        probe = Ridge((features - mean) / scale, weighted / weights[:, None], weights / weights.mean(), PENALTY).probe
        segmenter = copy.deepcopy(self.blank, {id(self.blank.net): self.blank.net})
        weight = probe.weight / scale
        segmenter.head.load_state_dict({"weight": weight[:, :, None, None], "bias": probe.bias - weight @ mean})
        return segmenter


def _shares(mask: np.ndarray, classes: int, grid: list[int]) -> Tensor:
    """Return the share (patches, classes) of each patch's pixels that has each class."""
    pixels = torch.tensor(mask)[None]
    shares = [F.adaptive_avg_pool2d((pixels == number).float(), (grid[0], grid[1])) for number in range(classes)]
    return torch.cat(shares).flatten(1).T


def _sample(shares: Tensor, count: int) -> Tensor:
    """Return the rows of about `count` random patches, and of each class's clearest one, lest a small class be lost."""
    return torch.cat([torch.from_numpy(sample_rows(len(shares), count)), shares.argmax(0)]).unique()
