"""Images that are labelled as a whole, and a model's predictions for them."""

import copy
import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.files import Files, Skipped, report_skipped
from selftaught.data.labels.classes import Labels
from selftaught.data.parts import file_of
from selftaught.data.store import Store
from selftaught.errors import require
from selftaught.evaluation import FewLabels, Scores, few_label_curve, fit_ridge, score
from selftaught.evaluation.duplicates import Pictures, copy_units
from selftaught.evaluation.splits import draw_per_class, group_units
from selftaught.model import Model
from selftaught.nets.readouts import Readout
from selftaught.reporting import sections
from selftaught.tasks.splits import COPY_OF_TEST, Split, keep_out, left_out, named, store_like

PROBE_LABELS = 3000  # enough to start a classifier from
TWO_LABELS = "Copies of one picture under different labels"


@dataclass(frozen=True)
class Labelled(Split[Labels]):
    """Decoded images with one class each, or with values."""

    @classmethod
    def of(cls, labels: Labels, like: Store, test: Labels | None = None) -> "Labelled":
        """Decode the labels' images as those of the store `like` are, less those that `usable` rules out.

        The labels keep their order.
        """
        order = as_listed(labels.files)
        listed = labels.take(order)
        store = store_like(like, listed.files)
        report_skipped(store.files.skipped)
        read = listed.only(store.files)
        kept, dropped = usable(read, Pictures.of(store), Pictures.of(store_like(store, test.files)) if test else None)
        places = order[np.isin(listed.files.names, store.files.names)]  # of each of the store's rows, in `labels`
        rows = np.flatnonzero(kept)[places[kept].argsort()]
        return cls(read.take(rows), store, rows, left_out=dropped)

    @property
    def targets(self) -> Tensor:
        return torch.from_numpy(self.labels.targets)

    def source(self, device: torch.device) -> Images:
        return Images(self.store, device, self.rows, self.labels.targets)

    def digest(self) -> str:
        labels = self.labels
        groups = labels.stated_groups.tolist()
        content = self.store.digest, self.rows.tolist(), labels.classes, labels.content(), groups
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def grouping(self) -> str:
        """Return a digest of the groups that were inferred and not stated, or "" without any. `digest` lacks them."""
        groups = self.labels.groups
        return hashlib.sha256(repr(groups.tolist()).encode()).hexdigest()[:16] if self.labels.inferred else ""

    def summary(self) -> str:
        # The rarest classes come first, since a mistyped label shows up as one.
        counts = sorted(zip(np.bincount(self.labels.targets).tolist(), self.labels.classes, strict=True))
        listed = ", ".join(f"{name} ({count:,})" for count, name in counts[:12]) + ", ..." * (len(counts) > 12)
        return f"{len(self):,} labels of {len(counts)} classes: {listed}"

    def with_every_class(self) -> "Labelled":
        """Return these labels, or refuse them if too little is left of a class or a column."""
        self.labels.require_learnable()
        return self

    def per_class(self, count: int) -> "Labelled":
        """Return a fixed random choice of up to so many labels of each class."""
        return self.take(draw_per_class(self.labels.targets, count, np.random.default_rng(0)))

    def units(self) -> np.ndarray:
        """Number the images, with one number for those that must not be split: a group, or a set of copies."""
        return units_of(self.labels, Pictures.of(self.store, self.rows))

    def features(self, model: Model) -> Tensor:
        """Return what the model's classifier reads, (N, width), from the files themselves as `predict` does."""
        found = model.embed(self.labels.files, tile=0).require_all(self.labels.files)
        return model.features([torch.from_numpy(found.vectors)], model.head)

    def predict(self, model: Model) -> "LabelledPredictions":
        """Answer for the files themselves, so that `predict` gives the very same answers."""
        assert model.readout
        scores = model.features([self.features(model)], model.classifier)
        return LabelledPredictions(self, model.readout, model.readout.activate(scores).numpy())


@dataclass(frozen=True)
class LabelledPredictions:
    """A model's outputs for images whose labels it did not learn from. `hits` and what follows are for classes."""

    data: Labelled
    readout: Readout
    outputs: np.ndarray  # (N, names): probabilities, or values

    @cached_property
    def answers(self) -> dict[str, np.ndarray]:
        """These are the readout's answers, by name."""
        return {name: each.numpy() for name, each in self.readout.decide(torch.from_numpy(self.outputs)).items()}

    @property
    def hits(self) -> np.ndarray:
        """Each image has 1 if it is classified rightly, and 0 if not."""
        return (self.answers["label"] == self.data.labels.targets).astype(float)

    @property
    def scores(self) -> Scores:
        return score(self.answers["label"], self.data.labels.targets, self.data.labels.classes)

    def section(self, on: str = "test images") -> sections.Section:
        """Return the scores and the mistakes for the report, which calls the images `on`."""
        # The report takes the likeliest class, which under a threshold need not be the label.
        decided = self.outputs * (self.answers["label"][:, None] == np.arange(self.outputs.shape[1]))
        return sections.of_predictions(self.data.labels, decided, self.data.store, self.data.rows, on)


def as_listed(files: Files) -> np.ndarray:
    """Return the rows in the order in which a folder is listed, so that labels share the store of their folder."""
    return Files.of(files.root, map(file_of, files)).names.argsort(kind="stable")


def units_of(labels: Labels, pictures: Pictures) -> np.ndarray:
    """Number the labels' pictures, with one number for each group or set of copies."""
    return copy_units(pictures, group_units(labels.groups))


def contradicted(labels: Labels, pictures: Pictures) -> np.ndarray:
    """Tell which pictures have a copy under another label. A flipped or turned one may well be of another class."""
    units = copy_units(pictures, turns=False)
    pairs = np.unique(np.stack([units, labels.targets]), axis=1)  # (2, each unit's classes)
    return np.bincount(pairs[0])[units] > 1


def usable(labels: Labels, pictures: Pictures, test: Pictures | None) -> tuple[np.ndarray, list[Skipped]]:
    """Tell which labels to keep, and list the rest: copies of `test` images, and pictures that have two labels."""
    copies = keep_out(pictures, test, "labelled") if test else np.zeros(len(labels), bool)
    unsure = contradicted(labels, pictures) & ~copies & labels.exclusive
    kept = ~copies & ~unsure
    names = labels.files.take(unsure)
    require(kept.any(), f"{TWO_LABELS} are all that is left: {named(names)}. Give each picture one label.")
    if unsure.any():
        say(f"{TWO_LABELS}, left out: {named(names)}.")
    return kept, left_out(labels.files.take(copies), COPY_OF_TEST) + left_out(names, "a copy of it has another label")


def draw_labels(labels: Labels, per_class: int | None, fraction: float | None, seed: int) -> np.ndarray:
    """Return the rows of all the labels, or of a seeded draw of equally many from each class."""
    if fraction and fraction < 1:
        per_class = max(1, round(fraction * len(labels) / len(labels.classes)))
    return draw_per_class(labels.targets, per_class or len(labels), np.random.default_rng(seed))


def with_probe(model: Model, features: Tensor, train: Labelled) -> Model:
    """Return a copy of `model` with a linear classifier, fitted to its frozen features of the training images."""
    model = copy.deepcopy(model)
    model.set_classes(train.labels.classes, *fit_ridge(features, train.targets, len(train.labels.classes)))
    return model


def probed(model: Model, train: Labelled) -> Model:
    """Return a copy of `model` under a linear probe, fitted to a sample of the labels that keeps it quick."""
    some = train.per_class(max(2, PROBE_LABELS // len(train.labels.classes)))
    return with_probe(model, some.features(model), some)


def few_label_curves(encoders: dict[str, Model], train: Labelled, test: Labelled) -> dict[str, list[FewLabels]]:
    """Measure each frozen encoder's accuracy against the number of labels, on samples that keep it quick."""
    train = train.per_class(40)
    test = test.sample(300)
    return {
        name: few_label_curve(train.features(encoder), train.targets, test.features(encoder), test.targets)
        for name, encoder in encoders.items()
    }
