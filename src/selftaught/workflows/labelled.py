"""Labelled images, ready to learn from."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.files import report_skipped
from selftaught.data.labels.classes import Labels
from selftaught.data.store import Store
from selftaught.errors import require
from selftaught.evaluation import fit_ridge
from selftaught.evaluation.splits import draw_per_class
from selftaught.model import Model
from selftaught.model.calibration import whole_images
from selftaught.workflows.request import Flags
from selftaught.workflows.start import copies_of_test


@dataclass(frozen=True)
class Labelled:
    labels: Labels
    store: Store
    rows: np.ndarray  # each label's row in the store

    @classmethod
    def of(cls, labels: Labels, store: Store, test: Labels | None = None) -> "Labelled":
        """The labels whose images are in `store`, less any copies of test images."""
        report_skipped(store.files.skipped)
        rows = np.flatnonzero(~copies_of_test(store, test.files if test else None, "labelled"))
        return cls(labels.only(store.files).take(rows), store, rows)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: np.ndarray) -> "Labelled":
        return Labelled(self.labels.take(chosen), self.store, self.rows[chosen])

    def source(self, device: torch.device) -> Images:
        return Images(self.store, device, self.rows, self.labels.targets)

    def digest(self) -> str:
        labels = self.labels
        content = self.store.digest, self.rows.tolist(), labels.classes, labels.targets.tolist(), labels.groups.tolist()
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def announce(self) -> None:
        """The rarest classes first, since a mistyped label shows up as one."""
        counts = sorted(zip(np.bincount(self.labels.targets).tolist(), self.labels.classes, strict=True))
        listed = ", ".join(f"{name} ({count:,})" for count, name in counts[:12]) + ", ..." * (len(counts) > 12)
        say(f"{len(self):,} labels of {len(counts)} classes: {listed}")

    def require_classes(self) -> None:
        missing = [name for number, name in enumerate(self.labels.classes) if number not in self.labels.targets]
        require(
            not missing,
            f"No usable image is left for the class {', '.join(missing)!r}. Label another, or drop the class.",
        )

    def features(self, model: Model) -> Tensor:
        """What the model's classifier would read, from the files themselves as in `predict`."""
        found = model.apply_to(self.labels.files, lambda x: model.head(model(x)), model.head.width)
        require(len(found.files) == len(self), f"Images in {found.files.root} changed during the run. Run it again.")
        return torch.from_numpy(found.vectors)

    def stored_features(self, model: Model, read: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The same, or what `read` gives, from the store: quicker, and resized a little differently."""
        batches = whole_images(self.source(model.device), np.arange(len(self)), model.preprocessing.size)
        return model.features(batches, read or (lambda x: model.head(model(x))))


def chosen_labels(labels: Labels, flags: Flags) -> Labels:
    return labels.take(chosen_rows(labels, flags))


def chosen_rows(labels: Labels, flags: Flags) -> np.ndarray:
    """All the labels, or a seeded draw of equally many from each class."""
    count = flags.labels_per_class
    if flags.label_fraction and flags.label_fraction < 1:
        count = max(1, round(flags.label_fraction * len(labels) / len(labels.classes)))
    return draw_per_class(labels.targets, count or len(labels), np.random.default_rng(flags.seed))


def with_probe(model: Model, features: Tensor, labels: Labels) -> Model:
    """A copy of `model` with a classifier fitted to its frozen features."""
    model = copy.deepcopy(model)
    model.set_classes(labels.classes, *fit_ridge(features, torch.from_numpy(labels.targets), len(labels.classes)))
    return model
