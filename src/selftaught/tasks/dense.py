"""What segmentation and detection share. Both say where things are, at each file's own size."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from selftaught.data.batches import Images, WithTargets
from selftaught.data.files import Files, Skipped, report_skipped
from selftaught.data.formats.decode import upright_shape
from selftaught.data.parallel import read_all
from selftaught.data.store import open_store
from selftaught.data.survey import typical_side
from selftaught.devices import tuned
from selftaught.errors import require
from selftaught.method.supervised.dense import Dense
from selftaught.model import Model, Preprocessing
from selftaught.model.dense import Locator
from selftaught.model.size import stored_side, working_size
from selftaught.model.task_nets import reload_task_net
from selftaught.runs.folder import Run
from selftaught.runs.options import SupervisedOptions
from selftaught.runs.request import Request
from selftaught.tasks.base import Assessment, SupervisedTask
from selftaught.tasks.splits import COPY_OF_TEST, AnyLabels, Split, copies_of_test, left_out
from selftaught.views import unit_range

DRAWN = 4  # images that the report shows, with what is true and what was found


@dataclass(frozen=True)
class DenseSplit(Split):
    """Decoded training images with masks or boxes."""

    targets: np.ndarray  # for each row of the store
    advice: str  # on how the labels were read
    model: Model  # that they are for, as it is before training
    size_given: bool  # by the user, so that no candidate may choose another

    def source(self, device: torch.device) -> Images:
        return WithTargets(self.store, device, self.rows, self.targets[self.rows])

    def digest(self) -> str:
        return hashlib.sha256(self.store.hashes[self.rows].tobytes() + self.targets[self.rows].tobytes()).hexdigest()

    def summary(self) -> str:
        classes = self.labels.classes
        return f"{len(self):,} images, with {len(classes)} classes: {', '.join(classes[:12])}{self.advice}"


@dataclass(frozen=True)
class DenseTestSet:
    """Test images with masks or boxes. They are scored at their own size, so they need no store."""

    labels: Any
    truth: list  # plain values that change when the labels do

    def digest(self) -> str:
        return hashlib.sha256(repr((list(self.labels.files.hashes()), self.truth)).encode()).hexdigest()[:16]


class DenseTask(SupervisedTask[AnyLabels]):
    """A task whose head is a feature pyramid over the backbone's stages."""

    method: ClassVar[type[Dense]]
    advice: ClassVar[str] = ""  # for labels of more than two classes

    @abstractmethod
    def read_one(self, source: str | Path, settings: dict[str, Any], like: AnyLabels | None) -> AnyLabels:
        """Read one set of labels. Test labels take their classes from the training labels that they are `like`."""

    @abstractmethod
    def targets(self, labels: AnyLabels, side: int) -> np.ndarray:
        """Return what training reads beside images that are stored at this side."""

    @abstractmethod
    def truth(self, labels: AnyLabels) -> list:
        """Return plain values that change when the labels do."""

    @abstractmethod
    def score(self, net: Locator, labels: AnyLabels) -> Assessment:
        """Compare what the network finds with the labels."""

    def read(self, train: str | Path, request: Request[SupervisedOptions]) -> tuple[AnyLabels, AnyLabels | None]:
        test = request.options.test
        require(
            not request.options.labels_per_class, "An image can hold several classes, so use --label-fraction here."
        )
        labels = self.read_one(train, request.overrides, None)
        return labels, self.read_one(test, request.overrides, labels) if test else None

    def load(self, model: Model, train: AnyLabels, test: AnyLabels | None, request: Any, run: Run) -> tuple[Split, Any]:
        model.cut_head(0)  # the pyramid reads the backbone alone
        side = typical_side(train.files)
        usual = partial(working_size, model.architecture.name, side, True, "locate", model.device)
        model.set_size(request.options.size or run.choose("size", usual))
        store = open_store(train.files, stored_side(model.preprocessing.size, side), model.preprocessing.pixels)
        report_skipped(store.files.skipped)
        train = train.take(np.flatnonzero(np.isin(train.files.names, store.files.names)))
        copies = copies_of_test(store, test.files if test else None, "labelled")
        rows = np.flatnonzero(~copies)
        count = max(2, round((request.options.label_fraction or 1) * len(rows)))
        rows = np.sort(np.random.default_rng(request.seed).permutation(rows)[:count])
        require(len(rows) > 1, "Training needs at least two labelled images that are not test images.")
        targets = self.targets(train, store.images.shape[-1])
        advice = self.advice * (len(train.classes) > 2)
        dropped = left_out(store.files.take(copies), COPY_OF_TEST)
        split = DenseSplit(
            train.take(rows), store, rows, targets, advice, model, bool(request.options.size), left_out=dropped
        )
        return split, DenseTestSet(test, self.truth(test)) if test else None

    def with_head(self, model: Model, settings: Any, train: DenseSplit) -> Dense:
        return self.method(model, settings, train.labels.classes).to(model.device)

    def assess(self, method: Any, before: Model, train: DenseSplit, test: Any, folder: Path) -> Assessment:
        net: Any = reload_task_net(folder, self.nets, before)  # as `predict` has it
        if test:
            report_skipped(test.labels.files.skipped)
            return self.score(net, test.labels)
        shown = self.score(net, train.labels.take(np.arange(len(train))[:DRAWN]))
        return Assessment("The model is trained, but not measured: give --test.", section=shown.section)


@torch.no_grad()
def locate(net: Locator, files: Files, skipped: list[Skipped]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each readable file's row, and what the network finds in it. The other files are added to `skipped`."""
    read = partial(_read, preprocessing=net.net.preprocessing)
    net.eval()
    with tuned(net.net.device):
        for row, (image, shape) in read_all(read, files, skipped, "Reading images", 8):
            x = unit_range(torch.tensor(image, device=net.net.device))[None]  # (1, channels, size, size)
            yield row, net.find(x, shape).cpu().numpy()


def backdrop(net: Locator, files: Files, row: int) -> torch.Tensor:
    """Read one image small, for the report to draw on."""
    return torch.tensor(net.net.preprocessing.pixels.read(files.root / files.name(row), 192)[0])


def _read(path: Path, preprocessing: Preprocessing) -> tuple[np.ndarray, tuple[int, int]]:
    return preprocessing.pixels.read(path, preprocessing.size)[0], upright_shape(path)
