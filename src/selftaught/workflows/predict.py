"""Label images with a saved classifier."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from selftaught.data.files import Skipped, find_images
from selftaught.data.tables import write_csv
from selftaught.model.starts import ModelName, open_model
from selftaught.workflows.outputs import claim, remember, unedited
from selftaught.workflows.start import report_skipped

HEADER = ("path", "label", "confidence")


@dataclass(frozen=True)
class Predicted:
    out: str
    images: int
    counts: dict[str, int]  # of each label
    skipped: list[Skipped]


def predict(
    model: ModelName,
    images: str | Path,
    out: str | Path,
    *,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Predicted:
    """Write a CSV of path, label and confidence. For results in memory, use `load(model).predict(images)`."""
    path = claim(out, [".csv"], unedited)
    files = find_images(images)
    found = open_model(model, files, None, backbone, device).predict(files)
    report_skipped(found.files.skipped)
    confidences = (round(float(value), 6) for value in found.confidences)
    write_csv(path, HEADER, zip(found.files, found.labels, confidences, strict=True))
    remember(path)
    return Predicted(str(path), len(found.files), dict(Counter(found.labels).most_common()), found.files.skipped)
