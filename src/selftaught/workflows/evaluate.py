"""Score frozen features on labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.console import say
from selftaught.data.files import Skipped, report_skipped, sample_rows
from selftaught.data.labels.classes import Labels, NoClassInCommon, read_labels, read_splits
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
from selftaught.evaluation.duplicates import copies, fingerprint, has_copy, join
from selftaught.evaluation.knn import neighbours_for, recall_at
from selftaught.evaluation.splits import group_units
from selftaught.model import Model
from selftaught.model.registry import ModelName, is_saved, open_model
from selftaught.model.text import is_text
from selftaught.nets.backbones import undisturbed
from selftaught.nets.stages import output_and_stages
from selftaught.workflows.evaluate_text import TextEvaluation, evaluate_text
from selftaught.workflows.exam import unseen
from selftaught.workflows.start import keep_out


@dataclass(frozen=True)
class Evaluation:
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


def evaluate(
    model: ModelName,
    train: str | Path | None = None,
    test: str | Path | None = None,
    *,
    against: Sequence[ModelName] | None = None,
    layer: int | str | None = None,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Evaluation | TextEvaluation:
    """kNN, linear and few-label accuracy on `test`, learned from `train` alone; and retrieval within `test`.

    `public:` and `random:` models in `against` run at the first model's size, unless `size` is given.
    `layer` is a stage's number, or "all", which fills `layers`. A text encoder takes scored pairs as `test`.
    """
    others = [against] if isinstance(against, str | Path) else list(against or ())
    if test is None:
        raise UserError("Give the labels to score with --test, and those to learn from with --train.")
    if is_text(model):
        require((train, layer, size) == (None, None, None), "A text encoder takes only --test: a CSV of scored pairs.")
        return evaluate_text([model, *others], test, device)
    require(
        layer in (None, "all") or str(layer).isdecimal(), f"--layer takes a stage's number, or all, but got {layer!r}."
    )
    known, asked = _splits(train, test)
    files = (known or asked).files
    require(
        size is None or not all(map(is_saved, [model, *others])),
        "--size is for public: and random: models. A run keeps the size that it was trained at.",
    )
    first = open_model(model, files, None if is_saved(model) else size, backbone, device)
    size = size or first.preprocessing.size
    rest = [open_model(other, files, None if is_saved(other) else size, backbone, device) for other in others]
    asked = unseen(asked, first, *rest)
    scores = [
        _score(name, net, known, asked, layer) for name, net in zip([model, *others], [first, *rest], strict=True)
    ]
    report_skipped(scores[0].skipped)
    return replace(scores[0], against=scores[1:])


def _splits(train: str | Path | None, test: str | Path) -> tuple[Labels | None, Labels]:
    if train is not None:
        try:
            known, asked = read_splits(train, test)
            assert asked
            return known, asked
        except NoClassInCommon:
            say("No test class is among the training classes, so only retrieval is scored.")
    return None, read_labels(test)


def _score(name: ModelName, model: Model, train: Labels | None, test: Labels, layer: int | str | None) -> Evaluation:
    title, size = model.architecture.name if isinstance(name, Model) else str(name), model.preprocessing.size
    if layer not in (None, "all"):
        model.cut_at(int(layer))
    say(f"Embedding {len(train or ()) + len(test):,} images with {title} at {size} px.")
    test, test_xs, test_prints = _read(model, test, layer == "all")
    test_y, units = torch.from_numpy(test.targets), join(group_units(test.groups), copies(test_prints, test_prints))
    xs, skipped, kept = test_xs, test.files.skipped, np.ones(len(test), bool)
    if train:
        train, xs, prints = _read(model, train, layer == "all")
        kept = ~keep_out(has_copy(prints, test_prints), "labelled")
        train, skipped = train.take(kept), train.files.skipped + skipped

    def scored(x: Tensor, test_x: Tensor, stage: int | None) -> Evaluation:
        sample, recall = x[sample_rows(len(x), 4096)], recall_at(test_x, test_y, torch.from_numpy(units))
        probes = _probes(x, train, test_x, test_y) if train else {}
        return Evaluation(
            title, size, recall, spread(sample), effective_rank(sample), len(test_x), [], layer=stage, **probes
        )

    output, *stages = (scored(x[kept], test_xs[n].contiguous(), n or model.layer) for n, x in enumerate(xs))
    return replace(output, skipped=skipped, layers=stages)


def _probes(x: Tensor, train: Labels, test_x: Tensor, test_y: Tensor) -> dict[str, Any]:
    y = torch.from_numpy(train.targets)
    return {
        "knn": accuracy(knn_predict(x, y, test_x), test_y),
        "k": neighbours_for(y),
        "linear": accuracy(fit_logistic(x, y, len(train.classes), group_units(train.groups))(test_x).argmax(1), test_y),
        "few_labels": few_label_curve(x, y, test_x, test_y),
        "train_images": len(x),
    }


def _read(model: Model, labels: Labels, every_stage: bool) -> tuple[Labels, list[Tensor], Tensor]:
    """The labels that can be read, with their images' features (then each stage's) and fingerprints, from one pass."""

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
    return labels.only(found.files), features, prints.unflatten(1, (channels, -1))
