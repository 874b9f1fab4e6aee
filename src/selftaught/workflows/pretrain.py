"""Learn from unlabelled images."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.data.batches import Images
from selftaught.data.clips import find_frames
from selftaught.data.files import sample_rows
from selftaught.data.labels.classes import Labels, read_splits
from selftaught.data.renders import WithRenders
from selftaught.data.shards.index import names_shards, open_shards
from selftaught.data.shards.remote import without_secrets
from selftaught.data.shards.stream import Stream
from selftaught.devices import pick_device, seeded
from selftaught.engine.distributed.worker import distributed
from selftaught.engine.monitors import Row
from selftaught.errors import require, unknown
from selftaught.evaluation import accuracy, few_label_curve, knn_predict
from selftaught.evaluation.splits import draw_per_class
from selftaught.method import METHODS, Method, TextMethod
from selftaught.model import Model
from selftaught.model.calibration import calibrate, rebase, whole_images
from selftaught.nets.own import from_file
from selftaught.settings import Overrides
from selftaught.workflows import evidence
from selftaught.workflows.labelled import Labelled
from selftaught.workflows.pretrain_text import pretrain_text
from selftaught.workflows.pretrained import Pretrained
from selftaught.workflows.request import Request, command_line
from selftaught.workflows.runs import Run, open_run
from selftaught.workflows.sources import source_for, stream_for, unlabelled_files, unseen_images
from selftaught.workflows.stage import Stage
from selftaught.workflows.start import Start, start_from, store_like


@distributed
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
    tile: int | None = None,
    bands: str | Sequence[int] | None = None,
    seed: int | None = None,
    device: str | None = None,
    processes: int | None = None,
    train: str | Path | None = None,
    test: str | Path | None = None,
    config: str | Path | None = None,
    set: Overrides | None = None,
) -> Pretrained:
    """Train an encoder on the images below a folder, and save it in `out`. The same call again resumes the run.

    `images` may also name WebDataset or Parquet shards, by a pattern or a URL, which are streamed.
    With `train` and `test` labels, kNN accuracy is shown along the way. It never steers training.
    A method with a task of its own, such as `mae`, is scored on that too; for this, `test` needs no labels.
    """
    arguments = dict(locals())
    request = Request.read(arguments)
    kind = find_method(method or request.flags.method)
    if issubclass(kind, TextMethod):
        return pretrain_text(kind, request, arguments)
    request.check(kind)
    require(bool(train) == bool(test) or (test and kind.task), "kNN during training needs both --train and --test.")
    known, asked = read_splits(train, test) if train else (None, None)
    where = pick_device(device)
    others = asked.files if asked else find_frames(test, kind.reads) if test else None

    with open_run(out, "pretrain") as run:
        run.expect(request.identity() | {"method": kind.name})
        shards = open_shards(images) if names_shards(images) else None
        files = shards.sample() if shards else unlabelled_files(run, images, kind)
        start = replace(start_from(run, files, request.flags, backbone, kind, where), shards=shards)
        require(not (shards and start.model.tile), "Images in shards cannot be cut into tiles. Leave --tile out.")
        if run.finished():
            done = replace(run.result(Pretrained), out=str(run.folder))
            return done if shards else replace(done, skipped=start.store.files.skipped)
        before, stage = starting_model(start), pretraining(run, kind, start, request)
        quiz = Quiz(start, known, asked) if known and asked else None
        fresh = source_for(stage.method, unseen_images(start, others, kind)) if others and kind.task else None
        fresh = None if isinstance(fresh, WithRenders) else fresh  # its task is on the renders, which it has seen
        outcome = stage.run(run.folder, request.budget, score=quiz.knn if quiz else None, held_out=fresh)
        name, side = start.model.architecture.name, start.model.preprocessing.size
        skipped = stage.source.skipped if isinstance(stage.source, Stream) else start.store.files.skipped
        done = Pretrained.of(outcome, run.folder, len(shards or start.store), skipped, kind, name, side)
        compared = {"before": before, "after": start.model}
        evidence.publish(
            run,
            command_line("pretrain", arguments | {"images": without_secrets(str(images))}),
            done.verdict,
            evidence.of_training(stage, outcome, before, start.model),
            evidence.of_skipped(skipped),
            evidence.of_curves(
                {name: few_label_curve(*quiz.features(net)) for name, net in compared.items()} if quiz else {}
            ),
        )
        run.finish(asdict(done))
        return done


def find_method(method: str | type[Method] | None) -> type[Method] | type[TextMethod]:
    if isinstance(method, type):
        return method
    if method and ".py:" in method:
        own = from_file(method)
        require(isinstance(own, type) and issubclass(own, Method), f"{method} is not a selftaught.method.Method.")
        return own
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
    stage = pretraining_stage(kind, start, request, run)
    stage.announce(f"{start.weights} weights")
    run.begin()
    return stage


def pretraining_stage(kind: type[Method], start: Start, request: Request, run: Run | None) -> Stage:
    """The stage that pretrains `start.model`. `run` keeps its settings."""
    model, flags = start.model, request.flags
    config = request.configure(kind, model, len(start.shards or start.rows), start.origin, model.device, run)
    images = Images(start.store, model.device, start.rows)
    if start.origin != "random":
        rebase(model, images)  # before the method copies it as a teacher
    with seeded(flags.seed):
        method = kind(model, config.settings)
    model.pretrained_by = kind.name
    method.check_data(torch.cat(list(whole_images(images, sample_rows(len(images), 256), 32))))
    source = stream_for(method, images, start.shards, run) if start.shards and run else source_for(method, images)
    return Stage("Pretraining", method, source, config.runtime, flags.seed)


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
