"""The one recipe for each kind of stage: pretraining, fine-tuning and distillation.

Each returns a `Stage` that trains a copy of the model that it is given. `run`, where there is one, keeps the stage's
settings, so that it resumes with them on another machine or release.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from selftaught.console import warn
from selftaught.data.batches import Images, Mixed
from selftaught.data.files import sample_rows
from selftaught.data.shards.index import Shards
from selftaught.data.shards.stream import Stream, lanes_for
from selftaught.devices import seeded
from selftaught.engine.distributed import group
from selftaught.errors import require
from selftaught.evaluation.probes import regress
from selftaught.method import Distill, Method
from selftaught.method.base import Origin
from selftaught.model import Model
from selftaught.model.calibration import MONITOR_IMAGES, calibrate, rebase, whole_images
from selftaught.runs.folder import Run
from selftaught.runs.request import Config, Request
from selftaught.tasks import CLASSIFY, SupervisedTask
from selftaught.tasks.labelled import Labelled
from selftaught.tasks.splits import Split
from selftaught.training import continued
from selftaught.training.setup import Start
from selftaught.training.stage import Stage
from selftaught.training.view_choice import choose_views, choose_views_for_teacher
from selftaught.views import Views


def pretraining(kind: type[Method], start: Start, request: Request, run: Run | None = None) -> Stage:
    """Prepare to pretrain the starting model on its unlabelled images."""
    model = copy.deepcopy(start.model)
    request = continued.with_defaults(request, kind, model, start.origin)
    config = _kept(request.configure(kind, model, len(start.shards or start.images), start.origin), run)
    if start.origin != "random":
        rebase(model, start.images)  # before the method copies it as a teacher
    continued.freeze_as_set(model, config.settings, start.origin, request.seed, run)
    with seeded(request.seed):
        method = kind(model, config.settings)
    model.pretrained_by = kind.name
    method.check_data(torch.cat(list(whole_images(start.images, sample_rows(len(start.images), 256), 32))))
    source = _stream(method, start.images, start.shards, run) if start.shards and run else method.source(start.images)
    return Stage("Pretraining", method, source, config.runtime, request.seed)


def finetuning(
    model: Model,
    origin: Origin,
    train: Split,
    request: Request,
    task: SupervisedTask = CLASSIFY,
    run: Run | None = None,
) -> Stage:
    """Prepare to train all of `model`, under a new head for the task, on the labelled images."""
    model = copy.deepcopy(model)
    config: Config = request.configure(task.method, model, len(train), origin)
    if isinstance(train, Labelled):
        config = _with_harmless_views(config, partial(_views_for_labels, model, origin, train), request, run)
    config = _kept(config, run)
    source = train.source(model.device)
    model.cut_head(config.settings.head_layer)
    if not config.settings.freeze_norm:  # the head is then fitted to the features that training will see
        if origin == "trained":
            rebase(model, source)
        calibrate(model, source)
    train.note_in(model)
    with seeded(request.seed):
        method = task.with_head(model, config.settings, train)
    return Stage("Fine-tuning", method, source, config.runtime, request.seed)


def distillation(
    student: Model,
    origin: Origin,
    teacher: Model,
    unlabelled: Images,
    train: Labelled | None,
    request: Request,
    run: Run | None = None,
) -> Stage:
    """Prepare to teach `student` the teacher's classes, or else its features, with any true labels mixed in."""
    student = copy.deepcopy(student)
    config: Config = request.configure(Distill, student, len(unlabelled), origin)
    if teacher.classes:
        config = _with_harmless_views(config, partial(choose_views_for_teacher, teacher, unlabelled), request, run)
    config = _kept(config, run)
    has_last_layer = bool(student.classes)
    with seeded(request.seed):
        method = Distill(student, config.settings, teacher)
    student.place(unlabelled.device)  # its new layer too
    if origin == "trained" and not config.settings.freeze_norm:
        rebase(student, unlabelled)
    if origin != "random" and not has_last_layer:
        _fit_last_layer(student, teacher, unlabelled)
    student.labelled |= teacher.labelled
    if train:
        student.labelled |= train.marks()
    source = Mixed(unlabelled, train.source(unlabelled.device)) if train else unlabelled
    return Stage("Distilling", method, source, config.runtime, request.seed)


def _kept(config: Config, run: Run | None) -> Config:
    return run.keep_settings(config) if run else config


def _with_harmless_views(config: Config, choose: Callable[..., Views], request: Request, run: Run | None) -> Config:
    """Drop the views that erase the labels, unless the user has chosen them or the run has its settings already."""
    if request.options.domain or (run and "settings" in run.record["chosen"]):
        return config
    views = choose(config.settings.augment, request.overrides)
    return replace(config, settings=replace(config.settings, augment=views))


def _views_for_labels(model: Model, origin: Origin, train: Labelled, views: Views, fixed: Collection[str]) -> Views:
    if origin == "random":  # its batch norm has no statistics yet
        model = copy.deepcopy(model)
        calibrate(model, train.source(model.device), MONITOR_IMAGES)
    return choose_views(model, train, views, fixed)


def _stream(method: Method, sample: Images, shards: Shards, run: Run) -> Stream:
    at_random = method.needs_refresh(0) or method.needs_refresh(1) or method.source(sample) is not sample
    require(not at_random, f"{method.name} looks images up at will, which shards do not allow. Unpack them.")
    run.expect_content("shards", shards.digest())
    fitting = lanes_for(shards, sample.store.images[0].nbytes) * group.size()
    lanes = run.choose("lanes", lambda: fitting)
    if lanes > fitting:
        warn(f"This run began on more processes, so each now holds up to {lanes / fitting:.0f} GB of images.")
    return Stream(shards, sample, method.settings.batch_size, lanes)


def _fit_last_layer(student: Model, teacher: Model, source: Images) -> None:
    """Regress the teacher's outputs on the student's features, so that a blank layer's gradients do not wreck them."""
    items = np.sort(sample_rows(len(source), 512))
    features = student.features(whole_images(source, items, student.preprocessing.size))  # (N, student's width)
    batches = whole_images(source, items, teacher.preprocessing.size)
    targets = teacher.features(batches, teacher.logits if teacher.classes else None)  # (N, classes or width)
    weight, bias = regress(features, targets if teacher.classes else targets - targets.mean(0))
    last = student.classifier if teacher.classes else student.head.get_submodule("0.0")
    last.load_state_dict({"weight": weight, "bias": bias})
