"""Scoring pretraining on the user's test images. No score ever steers the training."""

import hashlib
from functools import partial

import numpy as np
import torch
from torch import Tensor

from selftaught.data.batches import Images, Source
from selftaught.data.files import Files
from selftaught.data.labels.classes import Labels
from selftaught.data.renders import WithRenders
from selftaught.data.shards.stream import Stream
from selftaught.data.tiling import in_tiles
from selftaught.engine.monitors import TASK_SAMPLE, Row
from selftaught.errors import require
from selftaught.evaluation import FewLabels, accuracy, few_label_curve, knn_predict
from selftaught.evaluation.duplicates import Pictures, has_copy, may_be_copies
from selftaught.method import Method
from selftaught.model import Model
from selftaught.model.calibration import whole_images
from selftaught.tasks.label_order import in_neutral_order
from selftaught.tasks.labelled import Labelled, draw_labels
from selftaught.tasks.splits import store_like
from selftaught.training.setup import Start

MONITORED = 1000  # images of each split; embedding every labelled image could take longer than training


class KnnMonitor:
    """Measures kNN accuracy on a fixed sample of the training and the test labels."""

    def __init__(self, start: Start, train: Labels, test: Labels) -> None:
        per_class = max(2, MONITORED // len(train.classes))
        ordered = map(in_neutral_order, (train, test))
        some_train, some_test = (labels.take(draw_labels(labels, per_class, None, 0)) for labels in ordered)
        self.train = Labelled.of(some_train, start.store, test).source(start.model.device)
        self.test = Labelled.of(some_test, start.store).source(start.model.device)

    def knn(self, model: Model) -> Row:
        """Return the model's kNN accuracy, as a row of metrics."""
        test_features, test_targets = stored_features(model, self.test)
        return {"knn": accuracy(knn_predict(*stored_features(model, self.train), test_features), test_targets)}

    def curve(self, model: Model) -> list[FewLabels]:
        """Return the model's accuracy against the number of labels."""
        return few_label_curve(*stored_features(model, self.train), *stored_features(model, self.test))


def stored_features(model: Model, source: Images, projected: bool = False) -> tuple[Tensor, Tensor]:
    """Return the features (N, width) and the labels of stored images. With `projected`, the heads are applied too."""
    batches = whole_images(source, np.arange(len(source)), model.preprocessing.size)
    return model.features(batches, model.logits if projected else None), torch.tensor(source.labels)


def own_task_images(method: Method, start: Start, files: Files) -> Images | None:
    """Decode a sample of `files` to score the method's own task on, less copies of the images that training sees."""
    files = in_tiles(files, start.model.tile)
    store = store_like(start.store, files if method.reads == "clips" else files.sample(TASK_SAMPLE))
    rows = np.flatnonzero(~has_copy(Pictures.of(store), Pictures.of(start.store)))
    require(len(rows), "Every test image is also among the training images. Test on other images.")
    source = method.source(Images(store, start.model.device, rows))
    return None if isinstance(source, WithRenders) else source  # that task is on the renders, which it has seen


def keep_out_of_stream(source: Source, start: Start, files: Files) -> None:
    """Make a stream leave out the images that the method's own task is scored on. A store's were all compared."""
    if isinstance(source, Stream):
        test = Pictures.of(store_like(start.store, files.sample(TASK_SAMPLE)))
        source.in_test = partial(may_be_copies, of=test.prints)


def scoring_digest(start: Start, files: Files, *labels: Labels | None) -> str:
    """Return a digest of a sample of the test images' pixels, and of the labels that they are scored with."""
    content = [store_like(start.store, in_tiles(files, start.model.tile).sample(TASK_SAMPLE)).digest, len(files)]
    content += [(part.classes, part.targets.tolist(), list(part.files)) for part in labels if part]
    return hashlib.sha256(repr(content).encode()).hexdigest()
