"""Classification: one class for each image."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from selftaught.data.files import Files
from selftaught.data.labels.classes import Labels, read_splits
from selftaught.data.store import open_store
from selftaught.data.survey import typical_side
from selftaught.data.tables import write_csv
from selftaught.method import Finetune
from selftaught.model import Model
from selftaught.model.registry import ModelName, open_model
from selftaught.model.size import stored_side
from selftaught.reporting import sections
from selftaught.runs.folder import Run
from selftaught.runs.options import Network, SupervisedOptions
from selftaught.runs.outputs import claim, remember, unedited
from selftaught.runs.request import Request
from selftaught.tasks.base import Assessment, SupervisedTask, Written
from selftaught.tasks.label_order import in_order_for
from selftaught.tasks.labelled import Labelled, as_listed, draw_labels, few_label_curves, with_probe

PROBE_LABELS = 3000  # enough to start the classifier from


def probed(model: Model, train: Labelled) -> Model:
    """Return a copy of `model` under a linear probe, fitted to a sample of the labels that keeps it quick."""
    some = train.per_class(max(2, PROBE_LABELS // len(train.labels.classes)))
    return with_probe(model, some.features(model), some)


class Classify(SupervisedTask[Labels]):
    """Labels are class folders or a CSV. The head is linear, the loss cross-entropy, and the metric accuracy."""

    name = "classify"
    method = Finetune
    predict_options = ("tile",)

    def read(
        self, train: str | Path, request: Request[SupervisedOptions], classes: tuple[str, ...] | None = None
    ) -> tuple[Labels, Labels | None]:
        options = request.options
        labels, test = read_splits(train, options.test, classes, options.hints)
        labels = in_order_for(options.out, labels)  # type: ignore[attr-defined]
        return labels.take(draw_labels(labels, options.labels_per_class, options.label_fraction, request.seed)), test

    def load(self, model: Model, train: Labels, test: Labels | None, request: Any, run: Run) -> tuple[Labelled, Any]:
        side = stored_side(model.preprocessing.size, typical_side(train.files))
        store = open_store(train.files.take(as_listed(train.files)), side, model.preprocessing.pixels)
        return Labelled.of(train, store, test).with_every_class(), test and Labelled.of(test, store)

    def with_head(self, model: Model, settings: Any, train: Labelled) -> Finetune:
        # The classifier starts as a linear probe, so that its first gradients do not wreck the features.
        return Finetune(probed(model, train), settings)

    def assess(
        self, method: Finetune, before: Model, train: Labelled, test: Labelled | None, folder: Path
    ) -> Assessment:
        if test is None:
            return Assessment(
                "The classifier is trained, but not measured: give --test, or use fit, which holds labels out."
            )
        predictions = test.predict(method.model)
        scores = predictions.scores
        balanced = f"{scores.balanced_accuracy:.1%} with each class weighing the same"
        verdict = f"The classifier is right on {scores.accuracy:.1%} of {len(test):,} test images ({balanced})."
        curves = sections.of_curves(few_label_curves({"before": before}, train, test))
        return Assessment(verdict, asdict(scores), predictions.section() | curves, test.skipped)

    def open(self, model: ModelName, files: Files, backbone: Network, device: str | None) -> Model:
        return open_model(model, files, None, backbone, device)

    def predict(self, net: Model, files: Files, out: Path, **options: Any) -> Written:
        """Write a CSV of path, label and confidence."""
        claim(out, [".csv"], unedited("predict"))
        found = net.predict(files, tile=options.get("tile"))
        confidences = (round(float(value), 6) for value in found.confidences)
        write_csv(out, ("path", "label", "confidence"), zip(found.files, found.labels, confidences, strict=True))
        remember(out, "predict")
        return Written(len(found.files), Counter(found.labels), found.files.skipped)
