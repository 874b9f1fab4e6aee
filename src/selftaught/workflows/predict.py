"""Label images with a saved classifier."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from selftaught.data.files import Files, Skipped, find_images, report_skipped
from selftaught.data.tables import write_csv
from selftaught.data.tiling import in_tiles
from selftaught.devices import pick_device
from selftaught.errors import require
from selftaught.model.dense import Detector, Segmenter
from selftaught.model.folder import saved_record
from selftaught.model.painters import Colouriser, Enlarger, Filler, Painter
from selftaught.model.registry import ModelName, open_model
from selftaught.model.task_nets import RECORD, TaskNet, load_task_net
from selftaught.workflows.locating import write_boxes, write_masks
from selftaught.workflows.outputs import claim, remember, unedited
from selftaught.workflows.painting import paint_all

HEADER = ("path", "label", "confidence")
ONLY_INPAINTING = "--masks is for a model of inpainting."


@dataclass(frozen=True)
class Predicted:
    out: str
    images: int
    counts: dict[str, int]  # images with each label
    skipped: list[Skipped]


def predict(
    model: ModelName,
    images: str | Path,
    out: str | Path,
    *,
    masks: str | Path | None = None,
    tile: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Predicted:
    """Write a CSV of path, label and confidence. For results in memory, use `load(model).predict(images)`.

    A run of colorization, inpainting or super-resolution writes a picture for each image into the folder `out`, and a
    segmenter a mask. A detector writes a CSV with a row for each box.
    """
    if isinstance(model, str | Path) and (Path(model).expanduser() / RECORD).is_file():
        require(not tile, "--tile is for classifiers.")
        saved_record(Path(model).expanduser())  # refuses a run that is not finished
        kinds: tuple[type[TaskNet], ...] = Colouriser, Filler, Enlarger, Segmenter, Detector
        net = load_task_net(Path(model).expanduser(), kinds, backbone, pick_device(device))
        return _apply(net, find_images(images), Path(out).expanduser(), masks)
    require(not masks, ONLY_INPAINTING)
    path = claim(out, [".csv"], unedited)
    files = in_tiles(find_images(images), tile)
    found = open_model(model, files, None, backbone, device).predict(files)
    report_skipped(found.files.skipped)
    confidences = (round(float(value), 6) for value in found.confidences)
    write_csv(path, HEADER, zip(found.files, found.labels, confidences, strict=True))
    remember(path)
    return Predicted(str(path), len(found.files), dict(Counter(found.labels).most_common()), found.files.skipped)


def _apply(net: TaskNet, files: Files, out: Path, masks: str | Path | None) -> Predicted:
    require(not masks or isinstance(net, Filler), ONLY_INPAINTING)
    skipped, counts = list(files.skipped), Counter[str]()
    if isinstance(net, Painter):
        done = paint_all(net, files, out, masks, skipped)
    else:
        write: Any = write_masks if isinstance(net, Segmenter) else write_boxes
        done = len(found := write(net, files, out, skipped))
        counts.update(net.options.classes[number] for numbers in found.values() for number in set(numbers))
    if not done:
        raise files.none_readable(skipped)
    report_skipped(skipped)
    return Predicted(str(out), done, dict(counts.most_common()), skipped)
