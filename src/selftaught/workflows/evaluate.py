"""Score frozen features on labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from selftaught.console import say
from selftaught.data.files import Skipped, sample_rows
from selftaught.data.labels import Labels, read_splits
from selftaught.errors import require
from selftaught.evaluation import (
    FewLabels,
    accuracy,
    effective_rank,
    few_label_curve,
    fit_logistic,
    knn_predict,
    spread,
)
from selftaught.evaluation.duplicates import fingerprint, has_copy
from selftaught.evaluation.knn import neighbours_for
from selftaught.evaluation.splits import group_units
from selftaught.model import Model
from selftaught.model.starts import ModelName, is_saved, open_model
from selftaught.workflows.exam import unseen
from selftaught.workflows.start import keep_out, report_skipped


@dataclass(frozen=True)
class Evaluation:
    model: str
    size: int
    knn: float
    k: int
    linear: float
    few_labels: list[FewLabels]
    spread: float
    rank: float
    train_images: int
    test_images: int
    skipped: list[Skipped]
    against: list["Evaluation"] = field(default_factory=list)


def evaluate(
    model: ModelName,
    train: str | Path,
    test: str | Path,
    *,
    against: Sequence[ModelName] | None = None,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Evaluation:
    """kNN, linear and few-label accuracy on `test`, learned from `train` alone.

    `public:` and `random:` models in `against` run at the first model's size, unless `size` is given.
    """
    known, asked = read_splits(train, test)
    assert asked
    others = [against] if isinstance(against, str | Path) else list(against or ())
    require(
        size is None or not all(map(is_saved, [model, *others])),
        "--size is for public: and random: models. A run keeps the size that it was trained at.",
    )
    first = open_model(model, known.files, None if is_saved(model) else size, backbone, device)
    size = size or first.preprocessing.size
    rest = [open_model(other, known.files, None if is_saved(other) else size, backbone, device) for other in others]
    asked = unseen(asked, first, *rest)
    scores = [_score(name, net, known, asked) for name, net in zip([model, *others], [first, *rest], strict=True)]
    report_skipped(scores[0].skipped)
    return replace(scores[0], against=scores[1:])


def _score(name: ModelName, model: Model, train: Labels, test: Labels) -> Evaluation:
    title = model.architecture.name if isinstance(name, Model) else str(name)
    say(f"Embedding {len(train) + len(test):,} images with {title} at {model.preprocessing.size} px.")
    (train, x, prints), (test, test_x, test_prints) = _read(model, train), _read(model, test)
    kept = ~keep_out(has_copy(prints, test_prints), "labelled")
    train, x = train.take(kept), x[kept]
    y, test_y = torch.from_numpy(train.targets), torch.from_numpy(test.targets)
    sample = x[sample_rows(len(x), 4096)]
    return Evaluation(
        model=title,
        size=model.preprocessing.size,
        knn=accuracy(knn_predict(x, y, test_x), test_y),
        k=neighbours_for(y),
        linear=accuracy(fit_logistic(x, y, len(train.classes), group_units(train.groups))(test_x).argmax(1), test_y),
        few_labels=few_label_curve(x, y, test_x, test_y),
        spread=spread(sample),
        rank=effective_rank(sample),
        train_images=len(x),
        test_images=len(test_x),
        skipped=train.files.skipped + test.files.skipped,
    )


def _read(model: Model, labels: Labels) -> tuple[Labels, Tensor, Tensor]:
    """The labels that can be read, with their images' features and fingerprints from one pass."""
    channels, size = model.architecture.channels, model.preprocessing.size
    extra = fingerprint(torch.zeros(1, channels, size, size)).numel()

    def both(x: Tensor) -> Tensor:
        return torch.cat([model(x).cpu(), fingerprint(x).flatten(1)], dim=1)

    found = model.apply_to(labels.files, both, model.width + extra).require_some()
    features, prints = torch.from_numpy(found.vectors).split([model.width, extra], dim=1)
    return labels.only(found.files), features.contiguous(), prints.unflatten(1, (channels, -1))
