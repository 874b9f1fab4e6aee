"""Jigsaw: nine tiles pass through one network, each alone, and a head tells how they were shuffled."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.limits import Between, Share
from selftaught.method.pretext.base import ClassificationPretext, Outputs, PretextSettings
from selftaught.model import Model
from selftaught.nets.heads import Head, Layer
from selftaught.nets.transformers import from_patches
from selftaught.views import Dice, Views, tiles


@dataclass(frozen=True)
class JigsawSettings(PretextSettings):
    """These settings say how tiles are cut, and in how many ways they are shuffled."""

    permutations: Annotated[int, Between(2, 362_880)] = 64
    puzzles: Annotated[int, Between(1, 64)] = 4  # of each image; they share its tiles' features, so they cost little
    tile_scale: Share = 64 / 225  # a tile's side, as a share of the view's
    gap: Share = 11 / 64  # on average, as a share of a tile's side
    equalise: bool = True  # each tile's mean and deviation


@cache
def distant_permutations(count: int) -> np.ndarray:
    """Return (count, 9) permutations, each chosen for its Hamming distance from the nearest earlier one."""
    every = np.array(list(permutations(range(9))), np.uint8).T.copy()
    nearest = np.full(every.shape[1], 9)
    total = np.zeros(every.shape[1], np.int64)  # the summed distance breaks ties
    chosen = [int(np.random.default_rng(0).integers(every.shape[1]))]
    while len(chosen) < count:
        distance = (every != every[:, chosen[-1], None]).sum(0, dtype=np.uint8)
        nearest = np.minimum(nearest, distance)
        total += distance
        chosen.append(int((nearest * 9 * count + total).argmax()))
    return every[:, chosen].T.astype(np.int64)


class Jigsaw(ClassificationPretext):
    """Jigsaw classifies the permutation that shuffled an image's 3 x 3 tiles."""

    name = "jigsaw"
    summary = "Jigsaw: tell which of a set of permutations shuffled an image's nine tiles."
    paper = "https://arxiv.org/abs/1603.09246"
    settings: JigsawSettings
    orders: Tensor

    @classmethod
    def defaults(cls, job: Job) -> JigsawSettings:
        augment = Views(views=1, area=(0.7, 1.0), grey=0.3)  # grey hides the lens's colour fringes
        usual = JigsawSettings(augment, scaling.muon(job), scaling.batch_for(job, 64))
        # A small image's gaps would be a pixel or two, across which lines still continue.
        return replace(usual, augment=replace(augment, grey=0.1), tile_scale=0.25, gap=0.5) if job.small else usual

    def __init__(self, model: Model, settings: JigsawSettings) -> None:
        super().__init__(model, settings)
        self.choices = settings.permutations
        self.tile = model.side_at(settings.augment.view_scale * settings.tile_scale)
        self.gap = round(settings.gap * self.tile)
        narrow = min(512, model.width // 4 + 1)
        self.register_buffer("orders", torch.tensor(distant_permutations(settings.permutations)))
        self.each_tile = Head(model.width, [Layer(narrow)])
        self.answer = Head(9 * narrow, [Layer(8 * narrow), Layer(self.choices, norm="none", relu=False)])

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return the tiles in order, and each puzzle's label. The backbone sees each tile alone, so order is no cue."""
        layout = self.tile, self.gap, self.gap // 2
        x, dice = self.crops(batch, dice, tiles.span(*layout))
        cut = tiles.cut_tiles(x, dice, *layout)
        labels = dice.bits(self.settings.puzzles).T % self.choices  # (puzzles, N)
        return [tiles.equalise(cut) if self.settings.equalise else cut, labels]

    def shuffled(self, items: Tensor, labels: Tensor) -> Tensor:
        """Arrange tiles (9 * N, ...) into puzzles (puzzles * N, 9, ...), by the permutations numbered `labels`."""
        images = torch.arange(labels.shape[1], device=items.device)[:, None]
        rows = self.orders[labels] * len(images) + images  # (puzzles, N, 9)
        return items.index_select(0, rows.flatten()).unflatten(0, (-1, 9))

    def encode(self, views: list[Tensor]) -> Outputs:
        cut, labels = views
        features = self.each_tile(self.model(cut))  # (9 * N, narrow)
        logits = self.answer(self.shuffled(features, labels).flatten(1))  # (puzzles * N, choices)
        return self.by_image(logits, labels.flatten(), each=self.settings.puzzles)

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        puzzles = self.shuffled(views[0], views[1][:1])
        undoing = self.orders[self.encode(views)[0].flatten(0, 1)[: len(puzzles)].argmax(1)].argsort(1)
        solved = puzzles.take_along_dim(undoing[:, :, None, None, None], 1)
        return {name: from_patches(x.flatten(2), self.tile) for name, x in (("puzzle", puzzles), ("solved", solved))}
