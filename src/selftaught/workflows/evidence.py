"""Gathering what a run's report shows, as plain data. `report.json` keeps it, so pages need no images or model."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.atomic import write_json
from selftaught.console import counted
from selftaught.data.files import Skipped, sample_rows
from selftaught.data.labels.classes import Labels
from selftaught.data.store import Store
from selftaught.engine import Outcome
from selftaught.evaluation import FewLabels
from selftaught.evaluation.knn import nearest
from selftaught.evaluation.probes import principal_axes
from selftaught.method import Trainable
from selftaught.model import Model
from selftaught.model.calibration import whole_images
from selftaught.reporting.page import FORMAT, write_page
from selftaught.views import Dice
from selftaught.views.thumbnails import thumbnail
from selftaught.workflows.exam import Marked
from selftaught.workflows.runs import Run
from selftaught.workflows.stage import Stage

Section = dict[str, Any]
MAPPED, EXAMPLES, NEIGHBOURS, MISTAKES, CLASSES, SKIPPED = 360, 5, 4, 9, 20, 500


def publish(run: Run, command: str, verdict: str, *sections: Section) -> None:
    record = {"format": FORMAT, "kind": run.record["command"], "command": command, "verdict": verdict}
    for section in sections:
        record |= section
    write_json(run.folder / "report.json", record)
    write_page(run.folder / "report.html", [record | {"name": run.folder.resolve().name}])


def of_outcome(method: Trainable, outcome: Outcome, facts: dict[str, str], device: torch.device) -> Section:
    stride, items = 1 + len(outcome.history) // 300, "rows" if method.reads == "text" else "images"
    epochs = counted(outcome.epochs, "epoch")
    return {
        "facts": {
            "method": method.name,
            **facts,
            "training": f"{counted(outcome.steps, 'step')} of {method.settings.batch_size} ({epochs})",
            "speed": f"{outcome.images_per_second:,.0f} {items}/s on {device.type}",
        },
        "warnings": outcome.warnings,
        "history": [row for number, row in enumerate(outcome.history) if number % stride == 0 or "spread" in row],
        "chance": method.chance(),
        "task": outcome.pictures,
    }


def of_training(stage: Stage, outcome: Outcome, before: Model, after: Model, labels: Labels | None = None) -> Section:
    source, size = stage.images, after.preprocessing.size
    items = sample_rows(len(source), MAPPED)
    was, now = (net.features(whole_images(source, items, size)).nan_to_num(0, 0, 0) for net in (before, after))
    points = [
        _picture(source.store, source.rows[item])
        | {"x": x, "y": y, "label": labels.classes[labels.targets[item]] if labels else None}
        for item, (x, y) in zip(items, _layout(now).tolist(), strict=True)
    ]
    facts = {"backbone": after.architecture.name, "images": f"{len(stage.source):,} at {size} px"}
    return of_outcome(stage.method, outcome, facts, after.device) | {
        "views": _views(stage, items[:EXAMPLES]),
        "points": points,
        "neighbours": {"before": _neighbours(was), "after": _neighbours(now)},
    }


def of_marks(marked: Marked | None, what: str) -> Section:
    if marked is None:
        return {}
    data, predicted, confidence = marked.data, marked.probabilities.argmax(1), marked.probabilities.max(1)
    classes, truth = data.labels.classes, data.labels.targets
    wrong = np.flatnonzero(predicted != truth)
    trouble = np.bincount(np.concatenate([truth[wrong], predicted[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-trouble, kind="stable")[:CLASSES])
    scores = marked.scores
    return {
        "scores": asdict(scores) | {"on": what, "images": len(data), "classes": len(classes)},
        "confusion": [
            {
                "name": classes[row],
                "images": int((truth == row).sum()),
                "counts": np.bincount(predicted[truth == row], minlength=len(classes))[shown].tolist(),
            }
            for row in shown
        ],
        "mistakes": [
            _picture(data.store, data.rows[row])
            | {"label": classes[truth[row]], "predicted": classes[predicted[row]], "confidence": float(confidence[row])}
            for row in wrong[np.argsort(-confidence[wrong], kind="stable")][:MISTAKES]
        ],
    }


def of_curves(curves: dict[str, list[FewLabels]]) -> Section:
    return {"curves": {name: [asdict(point) for point in curve] for name, curve in curves.items() if curve}}


def of_skipped(skipped: list[Skipped]) -> Section:
    return {"skipped": [asdict(item) for item in skipped[:SKIPPED]], "skipped_count": len(skipped)}


@torch.no_grad()
def _views(stage: Stage, items: np.ndarray) -> list[list[str]]:
    """For each image: itself, then four of its views."""
    if stage.method.task:  # it draws pictures of its own
        return []
    batch, rows = stage.images.batch(items), []
    for draw in range(4):
        made = stage.method.views(batch, Dice(torch.arange(len(items), device=stage.images.device) + 1000 * draw))
        rows.append([thumbnail(view) for view in made[0][: len(items)]])
    originals = map(thumbnail, batch["images"], batch["aspect"].tolist())
    return [list(row) for row in zip(originals, *rows, strict=True)]


def _neighbours(features: Tensor) -> list[list[int]]:
    _, found = nearest(features[:EXAMPLES], features, NEIGHBOURS + 1)
    return [[other for other in row if other != number][:NEIGHBOURS] for number, row in enumerate(found.tolist())]


def _layout(features: Tensor) -> np.ndarray:
    """(N, 2) from 0 to 1, with similar images close together."""
    unit = F.normalize(features)
    unit = unit - unit.mean(0)
    xy = F.pad(unit @ principal_axes(unit)[1], (0, 1))[:, :2].numpy()
    if len(unit) >= 100 and xy.std(0).min() > 1e-6:  # fewer show little more than their principal axes do
        from sklearn.manifold import TSNE

        xy = TSNE(init=1e-4 * xy / xy[:, 0].std(), perplexity=20, random_state=0).fit_transform(unit.numpy())
    return (xy - xy.min(0)) / (np.ptp(xy, axis=0) + 1e-12)


def _picture(store: Store, row: int) -> Section:
    image = thumbnail(torch.tensor(store.images[row]), float(store.aspects[row]))
    return {"path": store.files.name(row), "image": image}
