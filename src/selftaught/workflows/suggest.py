"""Choose the images that are most worth labelling."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from selftaught.data.files import Skipped, find_images
from selftaught.data.tables import write_csv
from selftaught.errors import require
from selftaught.evaluation.coverage import representatives
from selftaught.model.starts import ModelName, open_model
from selftaught.workflows.outputs import claim, remember, unedited
from selftaught.workflows.start import report_skipped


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
    seed: int = 0,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Suggested:
    """Write a CSV of `count` typical and varied images. Fill in its label column, and give it to `--train`.

    Its paths are relative to the CSV, as `--train` reads them.
    """
    require(count > 0, f"--count must be at least 1, but is {count}.")
    require(0 <= seed < 2**32, f"--seed must be from 0 to {2**32 - 1}, but is {seed}.")
    path = claim(out, [".csv"], unedited)
    files = find_images(images)
    found = open_model(model, files, size, backbone, device).embed(files)
    report_skipped(found.skipped)
    names = list(found.files.take(representatives(torch.from_numpy(found.vectors), count, seed)))
    prefix = Path(os.path.relpath(files.root.resolve(), path.parent.resolve()))
    write_csv(path, ("path", "label"), (((prefix / name).as_posix(), "") for name in names))
    remember(path)
    return Suggested(str(path), names, len(found.files), found.skipped)
