"""The lists of mistakes and of suspect labels that `fit` leaves in its run."""

import os
from pathlib import Path
from typing import NamedTuple

from selftaught.atomic import file_hash
from selftaught.console import say
from selftaught.data.tables import write_csv
from selftaught.reporting.sections import Section, pictures_to_judge
from selftaught.runs.outputs import remember, unedited
from selftaught.tasks.labelled import Labelled

HEADER = ("path", "label", "predicted", "confidence")
SUSPECT = 0.2  # the suspicion from which a label is worth another look


class Mistake(NamedTuple):
    """One disagreement between a label and a model that did not learn from it."""

    place: int  # in the labels
    label: str
    predicted: str
    confidence: float  # in what was predicted
    suspicion: float  # up to 1: how far the model's answer leads the label


def worst_first(mistakes: list[Mistake]) -> list[Mistake]:
    """Sort mistakes by how strongly they speak against their labels."""
    return sorted(mistakes, key=lambda mistake: -mistake.suspicion)


def pictured(mistakes: list[Mistake], data: Labelled) -> list[Section]:
    """Return the mistakes as the report shows them, the worst first."""
    mistakes = worst_first(mistakes)
    pictures = pictures_to_judge(data.store, data.rows[[mistake.place for mistake in mistakes]])
    return [
        picture | {"label": mistake.label, "predicted": mistake.predicted, "confidence": mistake.confidence}
        for mistake, picture in zip(mistakes, pictures, strict=True)
    ]


def write_mistakes(path: Path, splits: dict[str, tuple[list[Mistake], Labelled]]) -> None:
    """Write the mistakes of each named split, most suspect first. Paths start at the file, as `--train` reads them."""
    folder = path.parent.resolve()
    rows = []
    for split, (mistakes, data) in splits.items():
        files = data.labels.files
        root = files.root.resolve()
        for place, label, predicted, confidence, suspicion in mistakes:
            name = Path(os.path.relpath(root / files.name(place), folder)).as_posix()
            rows.append((-suspicion, name, label, predicted, round(confidence, 6), split))
    if path.exists() and not unedited("fit")(path):  # the user may have corrected labels in it
        kept = path.rename(path.with_stem(f"{path.stem}-{file_hash(path)[:8]}"))
        say(f"{path} may have been edited, so it is kept as {kept.name}.")
    write_csv(path, (*HEADER, "split"), (row[1:] for row in sorted(rows)))
    remember(path, "fit")
