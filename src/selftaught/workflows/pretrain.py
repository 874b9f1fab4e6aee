"""Learn from unlabelled images."""

import copy
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.data.batches import Images
from selftaught.data.files import Skipped, find_images
from selftaught.data.labels import Labels, read_splits
from selftaught.devices import pick_device, seeded
from selftaught.engine.monitors import Row, calibrate, whole_images
from selftaught.errors import require, unknown
from selftaught.evaluation import accuracy, few_label_curve, knn_predict
from selftaught.evaluation.splits import draw_per_class
from selftaught.method import METHODS, Method
from selftaught.model import Model
from selftaught.settings import Overrides
from selftaught.workflows import evidence, verdicts
from selftaught.workflows.labelled import Labelled
from selftaught.workflows.request import Request, command_line
from selftaught.workflows.runs import Run, open_run
from selftaught.workflows.stage import Stage
from selftaught.workflows.start import Start, start_from, store_like


@dataclass(frozen=True)
class Pretrained:
    out: str
    images: int
    skipped: list[Skipped]
    method: str
    backbone: str
    size: int
    steps: int
    epochs: float
    images_per_second: float
    before: Row  # the monitors' figures for the starting weights
    after: Row
    warnings: list[str]


def pretrain(
    images: str | Path,
    out: str | Path,
    *,
    method: str | type[Method] | None = None,
    backbone: str | nn.Module | None = None,
    weights: str | Path | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    domain: str | None = None,
    seed: int | None = None,
    device: str | None = None,
    train: str | Path | None = None,
    test: str | Path | None = None,
    config: str | Path | None = None,
    set: Overrides | None = None,
) -> Pretrained:
    """Train an encoder on the images below a folder, and save it in `out`. The same call again resumes the run.

    With `train` and `test` labels, kNN accuracy is shown along the way. It never steers training.
    """
    arguments = dict(locals())
    request = Request.read(arguments)
    kind = find_method(method or request.flags.method)
    request.check(kind)
    require((train is None) == (test is None), "kNN during training needs both --train and --test.")
    known, asked = read_splits(train, test) if train else (None, None)
    files, where = find_images(images), pick_device(device)

    with open_run(out, "pretrain") as run:
        run.expect(request.identity() | {"method": kind.name})
        start = start_from(run, files, request.flags, backbone, kind.public_start, where)
        if run.finished():
            return replace(run.result(Pretrained), out=str(run.folder), skipped=start.store.files.skipped)
        before, stage = starting_model(start), pretraining(run, kind, start, request)
        quiz = Quiz(start, known, asked) if known and asked else None
        outcome = stage.run(run.folder, request.budget, score=quiz.knn if quiz else None)
        done = Pretrained(
            out=str(run.folder),
            images=len(start.store),
            skipped=start.store.files.skipped,
            method=kind.name,
            backbone=start.model.architecture.name,
            size=start.model.preprocessing.size,
            steps=outcome.steps,
            epochs=outcome.epochs,
            images_per_second=outcome.images_per_second,
            before=outcome.history[0],
            after=outcome.history[-1],
            warnings=outcome.warnings,
        )
        compared = {"before": before, "after": start.model}
        evidence.publish(
            run,
            command_line("pretrain", arguments),
            verdicts.on_pretraining(done.before, done.after, done.warnings),
            evidence.of_training(stage, outcome, before, start.model),
            evidence.of_curves(
                {name: few_label_curve(*quiz.features(net)) for name, net in compared.items()} if quiz else {}
            ),
        )
        run.finish(asdict(done))
        return done


def find_method(method: str | type[Method] | None) -> type[Method]:
    if isinstance(method, type):
        return method
    if method is not None and method not in METHODS:
        raise unknown("method", method, METHODS)
    return METHODS[method or "multiview"]


def starting_model(start: Start) -> Model:
    """A copy of the starting weights to compare with. Random ones get batch-norm statistics, to be fair to them."""
    model = copy.deepcopy(start.model)
    if start.origin == "random":
        calibrate(model, Images(start.store, model.device, start.rows))
    return model.eval()


def pretraining(run: Run, kind: type[Method], start: Start, request: Request) -> Stage:
    """The stage that pretrains `start.model`."""
    model, flags = start.model, request.flags
    config = request.configure(kind, model, len(start.rows), start.origin, model.device, run)
    with seeded(flags.seed):
        method = kind(model, config.settings)
    stage = Stage("Pretraining", method, Images(start.store, model.device, start.rows), config.runtime, flags.seed)
    stage.announce(f"{start.weights} weights")
    run.begin()
    return stage


class Quiz:
    """A fixed sample of each split, since embedding every labelled image could take longer than training."""

    def __init__(self, start: Start, train: Labels, test: Labels, images: int = 1000) -> None:
        self.parts = []
        for labels, others in ((train, test), (test, None)):
            count = max(2, images // len(labels.classes))
            sample = labels.take(draw_per_class(labels.targets, count, np.random.default_rng(0)))
            usable = Labelled.of(sample, store_like(start.store, sample.files), others)
            self.parts.append(usable.source(start.model.device))

    def features(self, model: Model) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        size = model.preprocessing.size
        train, test = (model.features(whole_images(part, np.arange(len(part)), size)) for part in self.parts)
        return train, torch.tensor(self.parts[0].labels), test, torch.tensor(self.parts[1].labels)

    def knn(self, model: Model) -> Row:
        train, train_labels, test, test_labels = self.features(model)
        return {"knn": accuracy(knn_predict(train, train_labels, test), test_labels)}
