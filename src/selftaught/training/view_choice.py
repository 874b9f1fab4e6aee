"""This module drops the kinds of view that erase the labels, as mirroring does where left and right are classes."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.files import sample_rows
from selftaught.evaluation.lookalikes import fingerprint
from selftaught.evaluation.probes import regress
from selftaught.evaluation.splits import assign_folds, draw_per_class
from selftaught.model import Model
from selftaught.model.calibration import whole_images
from selftaught.tasks.labelled import Labelled
from selftaught.views import Dice, Views, resize, unit_range

# The settings that switch each kind of change off.
KINDS: dict[str, dict[str, Any]] = {
    "mirror": {"flip": 0.0, "turns": False},
    "turn": {"turns": False, "rotation": 0.0},
    "colour": {"jitter": 0.0, "grey": 0.0, "solarise": 0.0, "noise": 0.0},
    "crop": {"area": (1.0, 1.0)},
}
STRENGTHS = ("brightness", "contrast", "saturation", "gain", "hue")  # further settings of colour
PLAIN = Views(views=1, area=(1.0, 1.0), flip=0.0)
LABELS = 240  # at most
CLASSES = 40  # at most, so that each has a few of those labels
FOLDS = 4
DRAWS = 2  # changed versions of each image
ERRORS = 3.0  # standard errors by which a change must cost labels
# The share of the probe's lead over chance that a change must cost. Training learns to see through colour and crops,
# which a probe cannot. Flips and turns cost a probe little, unless they swap some of the classes.
COST = {"mirror": 0.05, "turn": 0.1, "colour": 0.25, "crop": 0.25}


def choose_views(model: Model, train: Labelled, views: Views, fixed: Collection[str] = ()) -> Views:
    """Return `views` without any kind of change that makes held-out labels clearly harder for a probe on `model`.

    A kind stays if one of its settings is among those `fixed`. It takes at most nine passes over 240 images.
    """
    some = train.take(_sample(train.labels.targets))
    return _Trial(model, some.source(model.device), some.labels.targets, some.units()).choose(views, fixed)


def choose_views_for_teacher(teacher: Model, images: Images, views: Views, fixed: Collection[str] = ()) -> Views:
    """Do as `choose_views` does, with the teacher's own answers for unlabelled images as the labels."""
    items = np.sort(sample_rows(len(images), LABELS))
    batches = whole_images(images, items, teacher.preprocessing.size)
    answers = teacher.features(batches, teacher.logits).argmax(1).numpy()
    kept = _sample(answers)
    source = Images(images.store, images.device, images.rows[items[kept]])
    return _Trial(teacher, source, answers[kept], np.arange(len(kept))).choose(views, fixed)


def _sample(targets: np.ndarray) -> np.ndarray:
    """Return the places of a few labels from each of the commonest classes."""
    classes, first, counts = np.unique(targets, return_index=True, return_counts=True)
    common = classes[np.lexsort((first, -counts))[:CLASSES]]
    rows = np.flatnonzero(np.isin(targets, common))
    return rows[draw_per_class(targets[rows], LABELS // len(common), np.random.default_rng(0))]


@dataclass(frozen=True)
class _Trial:
    """A trial fits probes to changed images, and scores them on held-out images as they are."""

    model: Model
    images: Images
    targets: np.ndarray
    units: np.ndarray

    def choose(self, views: Views, fixed: Collection[str]) -> Views:
        if len(np.unique(self.targets[self.folds >= 0])) < 2:
            return views
        for kind, off in KINDS.items():
            keys = (*off, *STRENGTHS) if kind == "colour" else tuple(off)
            if any(key in fixed for key in keys) or replace(views, **off) == views:
                continue
            if self._erases(kind, replace(PLAIN, **{key: getattr(views, key) for key in keys})):
                say(
                    f"Changes of the kind '{kind}' make these labels harder to tell apart, so training leaves them out."
                )
                views = replace(views, **off)
        return views

    @cached_property
    def folds(self) -> np.ndarray:
        return assign_folds(self.targets, self.units, FOLDS)

    @cached_property
    def plain(self) -> list[Tensor]:
        return self._read(self._changed(PLAIN, 0))

    @cached_property
    def plain_hits(self) -> list[np.ndarray]:
        return [self._hits(witness, witness) for witness in self.plain]

    def _erases(self, kind: str, change: Views) -> bool:
        if kind == "mirror":
            mirrored = self._read(self._changed(replace(PLAIN, flip=1.0), 0))
            half = torch.from_numpy(np.random.default_rng(0).random((len(self.images), 1)) < 0.5)
            pairs = list(zip(mirrored, self.plain, strict=True))
            versions = [[torch.where(chosen, *pair) for pair in pairs] for chosen in (half, ~half)]
        else:
            versions = [self._read(self._changed(change, draw)) for draw in range(DRAWS)]
        # An untrained network cannot tell left from right, though training would teach it to. Thumbnails can.
        for witness in range(2 if kind in ("mirror", "turn") else 1):
            plain = self.plain[witness]
            before = self.plain_hits[witness]
            after = np.mean([self._hits(version[witness], plain) for version in versions], axis=0)
            lead = before.sum() - len(before) / len(np.unique(self.targets))
            lost = before.sum() - after.sum()
            if lost > max(ERRORS * np.linalg.norm(before - after), COST[kind] * lead):
                return True
        return False

    def _changed(self, change: Views, draw: int) -> Iterator[Tensor]:
        """Yield the images in batches at the model's size, each under one draw of the change."""
        items = np.arange(len(self.images))
        for part in np.array_split(items, math.ceil(len(items) / self.model.batch_size())):
            batch = self.images.batch(part)
            x = unit_range(batch["images"])  # (B, C, side, side)
            dice = Dice(batch["index"] + draw * len(items))
            x = change.move(x, batch["aspect"], dice, change.area, x.shape[-1])
            yield change.distort(resize(x, self.model.preprocessing.size), dice)

    def _read(self, batches: Iterator[Tensor]) -> list[Tensor]:
        """Return the model's features (N, width) and the images' thumbnails (N, values)."""
        parts = [(self.model.features([x]), fingerprint(x).flatten(1)) for x in batches]
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def _hits(self, changed: Tensor, plain: Tensor) -> np.ndarray:
        """Tell for each held-out label whether a probe that learns from the others, `changed`, gets it right."""
        classes, numbers = np.unique(self.targets, return_inverse=True)
        targets = torch.from_numpy(numbers)
        hits = []
        for fold in np.unique(self.folds[self.folds >= 0]):
            held = torch.from_numpy(self.folds == fold)
            probe = regress(changed[~held], F.one_hot(targets[~held], len(classes)).float())
            hits.append(probe(plain[held]).argmax(1) == targets[held])
        return torch.cat(hits).numpy()
