"""What `--int8` costs: the answers of the quantised file beside those of the exact one."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from selftaught.data.files import Files, Skipped, report_skipped
from selftaught.data.labels.classes import Labels
from selftaught.data.parallel import read_all
from selftaught.evaluation.comparison import balanced_mean
from selftaught.model import Model
from selftaught.tasks import linear_task
from selftaught.views import unit_range


@dataclass(frozen=True)
class Cost:
    """What could not be measured is None."""

    images: int
    cosine: float  # the mean one between an image's two embeddings
    agreement: float | None = None  # the share of the images that get the same answer
    metric: str | None = None  # this and the next two: on test labels
    fp32: float | None = None
    int8: float | None = None


def measure(model: Model, sessions: list[Any], files: Files, test: Labels | None) -> tuple[Cost, str]:
    """Run the fp32 and the int8 session on the files, which `test` may label. Return the cost, and a sentence on it."""
    rows, (exact, rough) = _outputs(model, sessions, files)
    first, second = (torch.from_numpy(each["embeddings"]) for each in (exact, rough))
    cosine = float(F.cosine_similarity(first, second).mean())
    text = f"On {len(rows):,} images, the embeddings in int8 have a mean cosine of {cosine:.3f} with those in fp32."
    if not model.readout:
        return Cost(len(rows), cosine), text
    task = linear_task(model.readout.task)
    agreement = float(task.agree(exact, rough).mean())
    text += f" The answer is the same for {agreement:.1%}."
    if not test:
        return Cost(len(rows), cosine, agreement), text
    test = test.take(rows)
    before, after = (task.credits(test, each) for each in (exact, rough))
    fp32, int8, gap = (balanced_mean(each, task.strata(test), rows) for each in (before, after, after - before))
    text += (
        f" {task.metric.capitalize()} is {task.shown(int8.value)} in int8 and {task.shown(fp32.value)} in fp32: "
        f"a {'gain' if gap.value > 0 else 'cost'} of {task.shown_gap(gap)}."
    )
    return Cost(len(rows), cosine, agreement, task.metric, fp32.value, int8.value), text


def _outputs(model: Model, sessions: list[Any], files: Files) -> tuple[np.ndarray, list[dict[str, np.ndarray]]]:
    """Return the rows that could be read, and each session's outputs. Images go singly: a batch shares a scale."""
    read = partial(model.preprocessing.pixels.read, side=model.preprocessing.input_shape)
    skipped: list[Skipped] = []
    rows = []
    found: list[dict[str, list]] = [defaultdict(list) for _ in sessions]
    for row, (image, _) in read_all(read, files, skipped, "Comparing int8 with fp32"):
        rows.append(row)
        inputs = {"images": unit_range(torch.tensor(image)[None]).numpy()}
        for session, outputs in zip(sessions, found, strict=True):
            for output, values in zip(session.get_outputs(), session.run(None, inputs), strict=True):
                outputs[output.name].append(values)
    if not rows:
        raise files.none_readable(skipped)
    report_skipped(skipped)
    return np.array(rows), [{name: np.concatenate(parts) for name, parts in each.items()} for each in found]
