"""What `fit` needs of a task that labels whole images, and so is a linear layer on an encoder's features."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from selftaught.data.files import Files
from selftaught.data.labels.classes import Labels, kept_apart
from selftaught.data.labels.hints import Hints
from selftaught.data.tables import write_csv
from selftaught.errors import require
from selftaught.evaluation import Probe
from selftaught.evaluation.comparison import Estimate
from selftaught.features.spreading import Graph
from selftaught.model import Answers, Model
from selftaught.model.heatmaps import against_strongest, evidence
from selftaught.model.network import AT_ONCE
from selftaught.model.registry import ModelName, open_model
from selftaught.nets.readouts import Readout
from selftaught.reporting.sections import Section
from selftaught.runs.options import Network, SupervisedOptions
from selftaught.runs.outputs import claim, remember, unedited
from selftaught.runs.request import Request
from selftaught.tasks.base import Task, Written
from selftaught.tasks.heatmaps import claim_heatmaps, write_heatmaps
from selftaught.tasks.label_order import in_order_for
from selftaught.tasks.labelled import LabelledPredictions
from selftaught.tasks.mistakes import Mistake

Repeats = Sequence[LabelledPredictions]  # of the same images: once for each repeat of the folds, or once for a test
Arrays = dict[str, np.ndarray]  # a readout's answers


class LinearTask(Task):
    """Its `labels` are always those that its own `read_labels` gave. A subclass follows the steps of `fit` in order."""

    metric: ClassVar[str]
    predict_options = ("tile", "heatmaps")
    takes_recall: ClassVar[bool] = False

    # Labels

    @abstractmethod
    def read_labels(self, source: str | Path, names: Sequence[str] | None, hints: Hints) -> Labels:
        """Read one set of labels. Those for a model, or for a test, take the `names` that are learned."""

    def read(
        self, train: str | Path, request: Request[SupervisedOptions], names: Sequence[str] | None = None
    ) -> tuple[Labels, Labels | None]:
        """Read the training labels, and the test labels if there are any."""
        options = request.options
        hints = options.hints
        labels, test = kept_apart(lambda x, own: self.read_labels(x, own or names, hints), train, options.test, hints)
        labels = in_order_for(options.out, labels)  # type: ignore[attr-defined]
        return labels.take(self.draw(labels, request)), test

    def draw(self, labels: Labels, request: Request[SupervisedOptions]) -> np.ndarray:
        """Return the rows of the labels that the request asks to use."""
        labels.require_learnable()
        require(not request.options.labels_per_class, "--labels-per-class is for classes. Use --label-fraction.")
        count = max(2, round((request.options.label_fraction or 1) * len(labels)))
        return np.sort(np.random.default_rng(request.seed).permutation(len(labels))[:count])

    @abstractmethod
    def summary(self, train: Any) -> str:
        """Describe the labelled images in a line, so that the user can see that they were read as meant."""

    @abstractmethod
    def unscored(self, labels: Any, scored: np.ndarray) -> list[str]:
        """Warn of what cannot be measured, since only the labels at these places can be held out."""

    # Learning

    @abstractmethod
    def readout(self, labels: Any) -> Readout:
        """Return the readout of a model of these labels, before it is calibrated."""

    @abstractmethod
    def probe(self, features: Tensor, labels: Any) -> Probe:
        """Fit the linear layer to the features of the labelled images."""

    @abstractmethod
    def head(self, graph: Graph, rows: Tensor, labels: Any, absent: Tensor) -> Probe:
        """Fit it to a whole pool, whose `rows` have these labels. The `absent` rows play no part."""

    @abstractmethod
    def calibration(self, held_out: Repeats) -> tuple[float, Tensor, Readout]:
        """Return the factor and the shifts that make the scores honest, and the readout that goes with them."""

    @abstractmethod
    def scores_of(self, outputs: Tensor) -> Tensor:
        """Undo the readout's `activate`."""

    # Measuring

    @abstractmethod
    def credits(self, labels: Any, answers: Arrays) -> np.ndarray:
        """Return each image's share (N,) of the metric, which is their mean with all `strata` weighing the same."""

    def strata(self, labels: Labels) -> np.ndarray:
        return np.zeros(len(labels), int)

    def mean_credits(self, repeats: Repeats) -> np.ndarray:
        """Return each image's credit, as a mean over the repeats."""
        return np.mean([self.credits(each.data.labels, each.answers) for each in repeats], axis=0)

    @abstractmethod
    def agree(self, first: Arrays, second: Arrays) -> np.ndarray:
        """Tell for each image whether two sets of answers come to the same."""

    def shown(self, value: float) -> str:
        """Format a value of the metric."""
        return f"{value:.3f}"

    def shown_gap(self, gap: Estimate) -> str:
        """Format the size of a difference in the metric, with its standard error."""
        return f"{abs(gap.value):.3f} ± {gap.error:.3f}"

    @abstractmethod
    def measures(self, repeats: Repeats) -> dict[str, Any]:
        """Return the fields of `fit`'s result that only this task has."""

    @abstractmethod
    def headline(self, score: Estimate, on: str, measures: dict[str, Any]) -> str:
        """Say how good the model is, as measured `on` some images."""

    def on_test(self, predictions: LabelledPredictions) -> dict[str, float]:
        """Return the fields of a candidate's row that only this task has."""
        return {}

    @abstractmethod
    def mistakes(self, predictions: LabelledPredictions) -> list[Mistake]:
        """List where the answers and the labels disagree."""

    @abstractmethod
    def section(self, repeats: Repeats, on: str) -> Section:
        """Return what the report shows of these predictions."""

    # Predicting

    def open(self, model: ModelName, files: Files, backbone: Network, device: str | None) -> Model:
        return open_model(model, files, None, backbone, device)

    def predict(self, net: Model, files: Files, out: Path, **options: Any) -> Written:
        """Write a CSV with the columns of the model's answers, and any heat maps."""
        claim(out, [".csv"], unedited("predict"))
        found: Answers = net.predict(files, tile=options.get("tile"))
        if pictures := claim_heatmaps(options.get("heatmaps"), found.files):
            maps = map(against_strongest, evidence(net, found.files))
            write_heatmaps(pictures, found.files, maps, net.preprocessing.pixels)
        return write_answers(found, out)


def write_answers(found: Answers, out: Path) -> Written:
    """Write the CSV of `predict`, whose path has been claimed."""
    write_csv(out, list(found.take(np.arange(1)).columns()), _rows(found))
    remember(out, "predict")
    unfamiliar = None if found.unfamiliar is None else int(found.unfamiliar.sum())
    return Written(len(found.files), found.counts(), found.files.skipped, unfamiliar)


def _rows(found: Answers) -> Iterator[list]:
    """Yield the rows of the CSV. It goes in parts, since many images times many classes would not fit in lists."""
    for start in range(0, len(found.files), AT_ONCE):
        part = found.take(np.arange(start, min(start + AT_ONCE, len(found.files))))
        for row in zip(*part.columns().values(), strict=True):
            yield [str(cell).lower() if isinstance(cell, bool) else cell for cell in row]
