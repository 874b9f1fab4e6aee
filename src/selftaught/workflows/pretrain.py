"""Learn from unlabelled images."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.files import Skipped, find_images, sample_rows
from selftaught.data.labels import Labels, read_labels
from selftaught.devices import pick_device, seeded
from selftaught.engine import Budget, Outcome
from selftaught.engine import train as run_loop
from selftaught.engine.monitors import Monitor, Row, calibrate, whole_images
from selftaught.errors import require, unknown
from selftaught.evaluation import accuracy, knn_predict
from selftaught.method import METHODS, Method
from selftaught.model import Model, save
from selftaught.model.starts import backbone_name
from selftaught.nets.own import is_own
from selftaught.settings import Overrides
from selftaught.views import DOMAINS
from selftaught.workflows.request import Request
from selftaught.workflows.runs import Run, open_run
from selftaught.workflows.start import Start, start_from, store_for

KNN_SAMPLE = 1000  # of each split, during training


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
    request = Request.read(
        config,
        set,
        method=method.name if isinstance(method, type) else method,
        backbone=backbone_name(backbone) if isinstance(backbone, nn.Module) else backbone,
        weights=weights,
        size=size,
        batch_size=batch_size,
        epochs=epochs,
        steps=steps,
        minutes=minutes,
        domain=domain,
        seed=seed,
    )
    kind = method if isinstance(method, type) else find_method(request.flags.method)
    request.check(kind)
    require((train is None) == (test is None), "kNN during training needs both --train and --test.")
    known = read_labels(train) if train else None
    asked = read_labels(test, known.classes) if test and known else None
    files, where = find_images(images), pick_device(device)

    with open_run(out, "pretrain") as run:
        run.expect(request.identity() | {"method": kind.name})
        net = backbone if is_own(backbone) else request.flags.backbone
        start = start_from(run, files, request.flags, net, kind.public_start, where)
        if result := run.result:
            say(f"The run in {run.folder} is finished.")
            return replace(Pretrained(**result), out=str(run.folder), skipped=start.store.files.skipped)
        score = knn_monitor(start.model, known, asked, where) if known and asked else None
        outcome = learn(run, run.folder, kind, start, request, request.budget, where, score=score)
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
        run.finish(asdict(done))
        return done


def find_method(name: str | None) -> type[Method]:
    if (name or "multiview") not in METHODS:
        raise unknown("method", str(name), METHODS)
    return METHODS[name or "multiview"]


def learn(
    run: Run,
    folder: Path,
    kind: type[Method],
    start: Start,
    request: Request,
    budget: Budget,
    device: torch.device,
    rows: np.ndarray | None = None,
    score: Callable[[Model], Row] | None = None,
) -> Outcome:
    """Pretrain `start.model` in place on these rows of the store, and save it in `folder`."""
    model, flags, source = start.model, request.flags, Images(start.store, device, rows)
    config = request.configure(run, kind, model, len(source), start.pretrained, device)
    with seeded(flags.seed):
        method = kind(model, config.settings)
    views, optim = config.settings.augment, config.settings.optim
    say(
        f"Pretraining {model.architecture.name} from {start.weights} weights with {kind.name}, on {device}.\n"
        f"  {len(source):,} images at {model.preprocessing.size} px, {model.architecture.channels} channels; "
        f"{views.views} views of {method.sides[0]} px; batch {config.settings.batch_size}; {optim.optimizer}\n"
        f"  domain {flags.domain}: {DOMAINS[flags.domain]}"
    )
    run.save()
    monitor = Monitor(model, source, score)
    outcome = run_loop(method, source, folder, budget, device, flags.seed, config.runtime, monitor)
    calibrate(model, source)
    save(model, folder)
    return outcome


def knn_monitor(model: Model, train: Labels, test: Labels, device: torch.device) -> Callable[[Model], Row]:
    """kNN on a fixed sample, since embedding every labelled image could take longer than training."""
    samples = []
    for labels in (train, test):
        sample = labels.take(np.sort(sample_rows(len(labels), KNN_SAMPLE)))
        store = store_for(model, sample.files)
        samples.append((Images(store, device), torch.from_numpy(sample.only(store.files).targets)))

    def score(current: Model) -> Row:
        size = current.preprocessing.size
        bank, queries = (current.features(whole_images(part, np.arange(len(part)), size)) for part, _ in samples)
        return {"knn": accuracy(knn_predict(bank, samples[0][1], queries), samples[1][1])}

    return score
