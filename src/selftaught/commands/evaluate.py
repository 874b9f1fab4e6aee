"""Score frozen features on labelled images."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selftaught.commands import command
from selftaught.commands.options import EvaluateOptions
from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.files import Files, Skipped, report_skipped, sample_rows
from selftaught.data.labels.classes import Labels, NoClassInCommon, read_labels, read_splits
from selftaught.data.store import open_store
from selftaught.data.survey import typical_side
from selftaught.errors import UserError, require
from selftaught.evaluation import (
    FewLabels,
    accuracy,
    effective_rank,
    few_label_curve,
    fit_logistic,
    knn_predict,
    spread,
)
from selftaught.evaluation.duplicates import Pictures
from selftaught.evaluation.knn import neighbours_for, recall_at
from selftaught.evaluation.lookalikes import fingerprint
from selftaught.evaluation.sentences import TextEvaluation, evaluate_text
from selftaught.model import Model
from selftaught.model.calibration import CALIBRATION_IMAGES, calibrate
from selftaught.model.registry import ModelName, is_random, is_saved, open_model
from selftaught.model.size import stored_side
from selftaught.model.text import is_text
from selftaught.nets.backbones import undisturbed
from selftaught.nets.stages import output_and_stages
from selftaught.tasks.label_order import in_neutral_order
from selftaught.tasks.labelled import units_of, usable
from selftaught.tasks.splits import left_unscored, unseen

THUMBNAILS = 32  # pixels; enough to find copies


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`."""

    model: str
    size: int
    recall_at: dict[str, float]  # retrieval among the test images, by k
    spread: float
    rank: float
    test_images: int
    skipped: list[Skipped]
    knn: float | None = None  # this and the next four need training labels
    k: int | None = None
    linear: float | None = None
    few_labels: list[FewLabels] = field(default_factory=list)
    train_images: int = 0
    layer: int | None = None  # None is the backbone's output
    layers: list["Evaluation"] = field(default_factory=list)
    against: list["Evaluation"] = field(default_factory=list)
    left_out: list[Skipped] = field(default_factory=list)  # copies, and test images whose labels a model has learned


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluation | TextEvaluation:
    """Measure kNN, linear and few-label accuracy on `test`, learned from `train` alone, and retrieval within `test`.

    `public:` and `random:` models in `against` run at the first model's size, unless `size` is given.
    `layer` is a stage's number, or "all", which fills `layers`. A text encoder takes scored pairs as `test`.
    """
    against, layer = options.against or (), options.layer
    names = [options.model, *([against] if isinstance(against, str | Path) else against)]
    if options.test is None:
        raise UserError("Give the labels to score with --test, and those to learn from with --train.")
    if is_text(options.model):
        only_test = (options.train, layer, options.size) == (None, None, None)
        require(only_test, "A text encoder takes only --test: a CSV of scored pairs.")
        return evaluate_text(names, options.test, options.device)
    is_stage = layer in (None, "all") or str(layer).isdecimal()
    require(is_stage, f"--layer takes a stage's number, or all, but got {layer!r}.")
    train, test = _splits(options.train, options.test, options)
    require(
        options.size is None or not all(map(is_saved, names)),
        "--size is for public: and random: models. A run keeps the size that it was trained at.",
    )
    files = (train or test).files
    models = [_open(names[0], files, options.size, options)]
    models += [_open(name, files, options.size or models[0].preprocessing.size, options) for name in names[1:]]
    train = train and in_neutral_order(train)
    scored = unseen(test, *models)
    first, *others = (_score(name, model, train, scored, layer) for name, model in zip(names, models, strict=True))
    report_skipped(first.skipped)
    return replace(first, against=others, left_out=first.left_out + left_unscored(test, scored))


def _splits(train: str | Path | None, test: str | Path, options: EvaluateOptions) -> tuple[Labels | None, Labels]:
    if train is not None:
        try:
            train_labels, test_labels = read_splits(train, test, hints=options.hints)
            return train_labels, test_labels or read_labels(test, hints=options.hints)
        except NoClassInCommon:
            say("No test class is among the training classes, so only retrieval is scored.")
    return None, read_labels(test, hints=options.hints)


def _open(name: ModelName, files: Files, size: int | None, options: EvaluateOptions) -> Model:
    """Open a model to score. Random weights get batch-norm statistics, as they do in `pretrain`, to be fair to them."""
    model = open_model(name, files, None if is_saved(name) else size, options.backbone, options.device)
    if is_random(name):
        sample = files.sample(CALIBRATION_IMAGES)
        side = stored_side(model.preprocessing.size, typical_side(sample))
        if len(store := open_store(sample, side, model.preprocessing.pixels)) > 1:
            calibrate(model, Images(store, model.device))
    return model


def _score(name: ModelName, model: Model, train: Labels | None, test: Labels, layer: int | str | None) -> Evaluation:
    title = model.architecture.name if isinstance(name, Model) else str(name)
    size = model.preprocessing.size
    if layer not in (None, "all"):
        model.cut_at(int(layer))
    say(f"Embedding {len(train or ()) + len(test):,} images with {title} at {size} px.")
    test, test_stages, test_pictures = _read(model, test, layer == "all")
    kept, left_out = usable(test, test_pictures, None)
    test = test.take(kept)
    test_stages = [features[kept] for features in test_stages]
    test_targets = torch.from_numpy(test.targets)
    units = torch.from_numpy(units_of(test, test_pictures.take(kept)))
    stages, skipped = test_stages, test.files.skipped
    if train:
        train, stages, pictures = _read(model, train, layer == "all")
        kept, dropped = usable(train, pictures, test_pictures)
        stages = [features[kept] for features in stages]
        train = train.take(kept)
        train_units = units_of(train, pictures.take(kept))
        skipped = train.files.skipped + skipped
        left_out = dropped + left_out

    def scored(number: int) -> Evaluation:
        features, test_features = stages[number], test_stages[number].contiguous()
        sample = features[sample_rows(len(features), 4096)]
        recall = recall_at(test_features, test_targets, units)
        probes = _probes(features, train, train_units, test_features, test_targets) if train else {}
        health = spread(sample), effective_rank(sample)
        return Evaluation(title, size, recall, *health, len(test), [], layer=number or model.layer, **probes)

    output, *layers = map(scored, range(len(stages)))
    return replace(output, skipped=skipped, layers=layers, left_out=left_out)


def _probes(x: Tensor, train: Labels, units: np.ndarray, test_x: Tensor, test_y: Tensor) -> dict[str, Any]:
    y = torch.from_numpy(train.targets)
    return {
        "knn": accuracy(knn_predict(x, y, test_x), test_y),
        "k": neighbours_for(y),
        "linear": accuracy(fit_logistic(x, y, len(train.classes), units)(test_x).argmax(1), test_y),
        "few_labels": few_label_curve(x, y, test_x, test_y),
        "train_images": len(x),
    }


def _read(model: Model, labels: Labels, every_stage: bool) -> tuple[Labels, list[Tensor], Pictures]:
    """Return the labels that can be read, their images' features (then each stage's), and their pictures."""
    if not every_stage and model.cache_key():  # other commands may have paid for this pass already, or will want it
        store = open_store(labels.files, THUMBNAILS, model.preprocessing.pixels)
        vectors = model.vectors(store.files).require_all(store.files).vectors
        return labels.only(store.files), [torch.from_numpy(vectors)], Pictures.of(store)

    def parts(x: Tensor) -> list[Tensor]:
        vectors = output_and_stages(model.backbone, model.prepare(x)) if every_stage else [model(x)]
        if every_stage and model.layer:
            vectors[0] = vectors[model.layer]
        return [part.cpu() for part in (*vectors, fingerprint(x).flatten(1))]

    channels, size = model.architecture.channels, model.preprocessing.size
    with undisturbed(model):
        widths = [part.shape[1] for part in parts(torch.zeros(1, channels, size, size, device=model.device))]
    found = model.apply_to(labels.files, lambda x: torch.cat(parts(x), dim=1), sum(widths)).require_some()
    *features, prints = torch.from_numpy(found.vectors).split(widths, dim=1)
    prints = prints.unflatten(1, fingerprint(torch.zeros(1, channels, size, size)).shape[1:])  # (N, C, s, s)
    return labels.only(found.files), features, Pictures(prints, found.files, model.preprocessing.pixels)
