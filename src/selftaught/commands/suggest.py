"""Choose the images that are most worth labelling."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.active.guesser import Guesser
from selftaught.commands import command
from selftaught.commands.options import SuggestOptions
from selftaught.data.clips import find_frames
from selftaught.data.files import Files, Skipped, report_skipped
from selftaught.data.labels.classes import Labels
from selftaught.data.labels.values import Values
from selftaught.data.tables import write_csv
from selftaught.evaluation.coverage import representatives, worth_labelling
from selftaught.model.registry import open_model
from selftaught.runs.outputs import claim, remember, unedited
from selftaught.tasks import linear_task


@dataclass(frozen=True)
class Suggested:
    """The result of `suggest`."""

    out: str
    paths: list[str]  # relative to the images' folder
    images: int
    skipped: list[Skipped]


@command(SuggestOptions)
def suggest(options: SuggestOptions) -> Suggested:
    """Write a CSV of `count` typical and varied images. Fill in its label column, and give it to `--train`.

    Its paths are relative to the CSV, as `--train` reads them. With `train`, it carries those labels over, and
    suggests images that are unlike theirs and that a model of them is unsure of.
    """
    writer = "suggest-with-labels" if options.train else "suggest"  # a sheet without labels replaces none with them
    path = claim(options.out, [".csv"], unedited("suggest", writer))
    task = linear_task(options.task)
    files = find_frames(options.images)
    train = task.read_labels(options.train, None, options.hints) if options.train else None
    model = open_model(options.model, files, options.size, options.backbone, options.device)
    found = model.embed(files)
    report_skipped(found.skipped)
    features = torch.from_numpy(found.vectors)
    if train:
        labelled = model.vectors(train.files).require_some()
        rows = _next_rows(
            options, found.files, features, train.only(labelled.files), torch.from_numpy(labelled.vectors)
        )
    else:
        rows = representatives(features, options.count, options.seed)
    chosen = found.files.take(rows)

    columns = _columns(train) if train else {name: [] for name in options.hints.label_columns or ["label"]}
    blank = [(name, *[""] * len(columns)) for name in _seen_from(path, chosen)]
    filled = zip(_seen_from(path, train.files) if train else [], *columns.values(), strict=True)
    write_csv(path, ("path", *columns), [*blank, *filled])
    remember(path, writer)
    return Suggested(str(path), list(chosen), len(found.files), found.skipped)


def _next_rows(options: SuggestOptions, files: Files, features: Tensor, train: Labels, labelled: Tensor) -> np.ndarray:
    """Choose as the page of `label` does, from the features of the pool and of the labelled images."""
    mean = features.mean(0)
    features = F.normalize(features.sub_(mean), out=features)  # in place, as the table may be huge
    labelled = F.normalize(labelled - mean)
    values = train.values if isinstance(train, Values) else np.eye(len(train.classes))[train.targets]
    guesser = Guesser(options.task, train.classes, labelled, torch.from_numpy(values).float())
    uncertainty = torch.from_numpy(guesser.answers(files, features).uncertainty)
    free = np.flatnonzero(~np.isin(_seen_from(Path(), files), _seen_from(Path(), train.files)))
    return worth_labelling(features, free, options.count, labelled, uncertainty, options.seed)


def _columns(train: Labels) -> dict[str, list[str]]:
    """Return the cells that hold these labels, by the name of their column."""
    if isinstance(train, Values):
        cells = [["" if np.isnan(value) else f"{value:.15g}" for value in column] for column in train.values.T]
        columns = dict(zip(train.classes, cells, strict=True))
    else:
        columns = {"label": [train.classes[number] for number in train.targets]}
    return columns | ({"group": list(train.named_groups)} if any(train.named_groups) else {})


def _seen_from(sheet: Path, files: Files) -> list[str]:
    root, folder = files.root.resolve(), sheet.parent.resolve()
    return [Path(os.path.relpath(root / name, folder)).as_posix() for name in files]
