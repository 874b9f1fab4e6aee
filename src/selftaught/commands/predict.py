"""Apply a trained model to images, and write its answers."""

from dataclasses import dataclass
from pathlib import Path

from selftaught.commands import command
from selftaught.commands.options import PredictOptions
from selftaught.data.clips import find_frames
from selftaught.data.files import Skipped, report_skipped
from selftaught.errors import UserError
from selftaught.tasks import task_of

ONLY_FOR = {"tile": "classifiers", "masks": "a model of inpainting", "heatmaps": "a model from fit"}


@dataclass(frozen=True)
class Predicted:
    """The result of `predict`."""

    out: str
    images: int
    counts: dict[str, int]  # images with each label
    skipped: list[Skipped]
    unfamiliar: int | None = None  # images unlike those that the model was fitted on; None if it cannot tell


@command(PredictOptions)
def predict(options: PredictOptions) -> Predicted:
    """Write a CSV with the model's answers for each image. For results in memory, use `load(model).predict(images)`.

    A run of colorization, inpainting or super-resolution writes a picture for each image into the folder `out`, and a
    segmenter a mask. A detector writes a CSV with a row for each box.
    """
    task = task_of(options.model)
    given = {name: value for name in ONLY_FOR if (value := getattr(options, name))}
    for name in given.keys() - task.predict_options:
        raise UserError(f"--{name} is for {ONLY_FOR[name]}.")
    files = find_frames(options.images)
    out = Path(options.out).expanduser()
    written = task.predict(task.open(options.model, files, options.backbone, options.device), files, out, **given)
    if not written.images:
        raise files.none_readable(written.skipped)
    report_skipped(written.skipped)
    counts = dict(written.counts.most_common())
    return Predicted(str(out), written.images, counts, written.skipped, written.unfamiliar)
