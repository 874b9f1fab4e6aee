"""Label images with a saved classifier."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from selftaught.data.files import Skipped, find_images
from selftaught.data.tables import write_csv
from selftaught.devices import pick_device
from selftaught.errors import require
from selftaught.model import painters
from selftaught.model.starts import ModelName, open_model
from selftaught.workflows.outputs import claim, remember, unedited
from selftaught.workflows.painting import paint_all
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
    masks: str | Path | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Predicted:
    """Write a CSV of path, label and confidence. For results in memory, use `load(model).predict(images)`.

    A run of colorization, inpainting or super-resolution writes a picture for each image into the folder `out`.
    """
    if isinstance(model, str | Path) and (Path(model).expanduser() / painters.RECORD).is_file():
        painter = painters.load_painter(Path(model).expanduser(), backbone, pick_device(device))
        written, skipped = paint_all(painter, find_images(images), Path(out).expanduser(), masks)
        report_skipped(skipped)
        return Predicted(str(out), written, {}, skipped)
    require(not masks, "--masks is for a model of inpainting.")
    path = claim(out, [".csv"], unedited)
    files = find_images(images)
    found = open_model(model, files, None, backbone, device).predict(files)
    report_skipped(found.files.skipped)
    confidences = (round(float(value), 6) for value in found.confidences)
    write_csv(path, HEADER, zip(found.files, found.labels, confidences, strict=True))
    remember(path)
    return Predicted(str(path), len(found.files), dict(Counter(found.labels).most_common()), found.files.skipped)
