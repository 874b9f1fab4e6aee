"""Choose the images that are most worth labelling."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from selftaught.data.files import Files, Skipped, find_images, report_skipped
from selftaught.data.labels.classes import read_labels
from selftaught.data.tables import write_csv
from selftaught.data.tiling import in_tiles
from selftaught.errors import require
from selftaught.evaluation.coverage import representatives
from selftaught.model.registry import ModelName, open_model
from selftaught.workflows.outputs import claim, remember, unedited


@dataclass(frozen=True)
class Suggested:
    out: str
    paths: list[str]  # relative to the images' folder
    images: int
    skipped: list[Skipped]


def suggest(
    model: ModelName,
    images: str | Path,
    out: str | Path,
    *,
    count: int = 100,
    train: str | Path | None = None,
    seed: int = 0,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Suggested:
    """Write a CSV of `count` typical and varied images. Fill in its label column, and give it to `--train`.

    Its paths are relative to the CSV, as `--train` reads them. With `train`, it carries those labels over, and
    suggests images unlike theirs.
    """
    require(count > 0, f"--count must be at least 1, but is {count}.")
    require(0 <= seed < 2**32, f"--seed must be from 0 to {2**32 - 1}, but is {seed}.")
    path = claim(out, [".csv"], unedited)
    files, known = find_images(images), read_labels(train) if train else None
    net = open_model(model, files, size, backbone, device)
    found = net.embed(in_tiles(files, net.tile))
    report_skipped(found.skipped)
    labelled = torch.from_numpy(net.embed(known.files).vectors) if known else None
    chosen = found.files.take(representatives(torch.from_numpy(found.vectors), count, seed, labelled))
    rows = [(name, "", "") for name in _seen_from(path, chosen)]
    if known:
        rows += zip(_seen_from(path, known.files), (known.classes[n] for n in known.targets), known.groups, strict=True)
    columns = 3 if any(group for *_, group in rows) else 2
    write_csv(path, ("path", "label", "group")[:columns], (row[:columns] for row in rows))
    remember(path)
    return Suggested(str(path), list(chosen), len(found.files), found.skipped)


def _seen_from(sheet: Path, files: Files) -> list[str]:
    root, folder = files.root.resolve(), sheet.parent.resolve()
    return [Path(os.path.relpath(root / name, folder)).as_posix() for name in files]
