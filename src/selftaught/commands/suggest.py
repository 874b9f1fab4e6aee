"""Choose the images that are most worth labelling."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from selftaught.commands import command
from selftaught.commands.options import SuggestOptions
from selftaught.data.clips import find_frames
from selftaught.data.files import Files, Skipped, report_skipped
from selftaught.data.labels.classes import read_labels
from selftaught.data.tables import write_csv
from selftaught.evaluation.coverage import representatives
from selftaught.model.registry import open_model
from selftaught.runs.outputs import claim, remember, unedited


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
    suggests images unlike theirs.
    """
    writer = "suggest-with-labels" if options.train else "suggest"  # a sheet without labels replaces none with them
    path = claim(options.out, [".csv"], unedited("suggest", writer))
    files = find_frames(options.images)
    train = read_labels(options.train, hints=options.hints) if options.train else None
    model = open_model(options.model, files, options.size, options.backbone, options.device)
    found = model.embed(files)
    report_skipped(found.skipped)
    labelled = torch.from_numpy(model.embed(train.files).vectors) if train else None
    chosen = found.files.take(representatives(torch.from_numpy(found.vectors), options.count, options.seed, labelled))
    rows = [(name, "", "") for name in _seen_from(path, chosen)]
    if train:
        rows += zip(
            _seen_from(path, train.files), (train.classes[n] for n in train.targets), train.named_groups, strict=True
        )
    columns = 3 if any(group for *_, group in rows) else 2
    write_csv(path, ("path", "label", "group")[:columns], (row[:columns] for row in rows))
    remember(path, writer)
    return Suggested(str(path), list(chosen), len(found.files), found.skipped)


def _seen_from(sheet: Path, files: Files) -> list[str]:
    root, folder = files.root.resolve(), sheet.parent.resolve()
    return [Path(os.path.relpath(root / name, folder)).as_posix() for name in files]
