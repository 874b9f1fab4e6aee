"""The sections of a run's report, as plain data. `report.json` keeps it, so pages need no images or model."""

import hashlib
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.console import counted
from selftaught.data.batches import Images
from selftaught.data.files import Files, Skipped, sample_rows
from selftaught.data.labels.classes import Labels
from selftaught.data.parallel import read_all
from selftaught.data.store import Store
from selftaught.data.survey import typical_length
from selftaught.engine import Outcome
from selftaught.evaluation import FewLabels, score
from selftaught.evaluation.knn import nearest
from selftaught.evaluation.probes import principal_axes
from selftaught.method import Method, Trainable
from selftaught.model import Model
from selftaught.model.calibration import whole_images
from selftaught.views import Dice
from selftaught.views.thumbnails import thumbnail

Section = dict[str, Any]
# How many of each the page shows, at most.
CURVE_POINTS = 300
MAPPED = 360
EXAMPLES = 5
NEIGHBOURS = 4
DETAILED = 48  # mistakes that are read again from their files, at up to DETAIL pixels
PICTURED = 500  # the others have only their names
DETAIL = 640
CLASSES = 20
SKIPPED = 500


def of_outcome(method: Trainable, outcome: Outcome, facts: dict[str, str], device: torch.device) -> Section:
    """Return the facts and the curves of one stage of training."""
    stride = 1 + len(outcome.history) // CURVE_POINTS
    items = "rows" if method.reads == "text" else "images"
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
        "pictures": outcome.pictures,
    }


def of_features(source: Images, before: Model, after: Model, classes: tuple[str, ...] = ()) -> Section:
    """Return a map of a sample of the images, and some of their nearest neighbours before and after training."""
    items = sample_rows(len(source), MAPPED)
    size = after.preprocessing.size
    was, now = (model.features(whole_images(source, items, size)).nan_to_num(0, 0, 0) for model in (before, after))
    labels = [None if source.labels is None else classes[source.labels[item]] for item in items]
    return _of_map(source.store, source.rows[items], was, now, labels)


@torch.no_grad()
def of_adaptation(model: Model, encoder: str, store: Store, embedded: np.ndarray, summaries: Tensor) -> Section:
    """Return the facts and the map of an adapted model, from the `summaries` of the store's `embedded` images."""
    assert model.adapter
    items = sample_rows(len(summaries), MAPPED)
    was = summaries[items, : model.adapter.parts[0]]
    now = model.features([summaries[items]], model.adapter)
    facts = {"encoder": encoder, "unlabelled images": f"{len(summaries):,}"}
    shown = _of_map(store, np.flatnonzero(embedded)[items], was, now, [None] * len(items))
    return {"facts": facts, "warnings": [], "history": []} | shown


def _of_map(store: Store, rows: np.ndarray, was: Tensor, now: Tensor, labels: list[str | None]) -> Section:
    places = zip(rows, _layout(now).tolist(), labels, strict=True)
    points = [_picture(store, row) | {"x": x, "y": y, "label": label} for row, (x, y), label in places]
    return {"points": points, "neighbours": {"before": _neighbours(was), "after": _neighbours(now)}}


@torch.no_grad()
def of_views(method: Method, source: Images) -> Section:
    """Return a few images, each followed by four of the views that the method makes of it."""
    if method.task:  # it draws pictures of its own
        return {"views": []}
    items = sample_rows(len(source), MAPPED)[:EXAMPLES]
    batch = source.batch(items)
    columns = [list(map(thumbnail, batch["images"], batch["aspect"].tolist()))]
    for draw in range(4):
        views = method.views(batch, Dice(torch.arange(len(items), device=source.device) + 1000 * draw))
        columns.append([thumbnail(view) for view in views[0][: len(items)]])
    return {"views": [list(row) for row in zip(*columns, strict=True)]}


def of_classes(labels: Labels, predicted: np.ndarray, on: str) -> Section:
    """Return a classifier's scores and confusion matrix, from the classes (rounds, N) that it gave these images."""
    classes = labels.classes
    rounds = len(predicted)
    truth, predicted = np.tile(labels.targets, rounds), predicted.ravel()
    wrong = predicted != truth
    trouble = np.bincount(np.concatenate([truth[wrong], predicted[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-trouble, kind="stable")[:CLASSES])
    about = {"on": on, "images": len(labels), "classes": len(classes), "rounds": rounds}
    return {
        "scores": asdict(score(predicted, truth, classes)) | about,
        "confusion": [
            {
                "name": classes[row],
                "images": int((truth == row).sum()),
                "counts": np.bincount(predicted[truth == row], minlength=len(classes))[shown].tolist(),
            }
            for row in shown
        ],
    }


def of_scored(files: Files) -> Section:
    """Return a digest of the images that a run was scored on, which tells whether two runs' scores compare."""
    return {"scored": hashlib.sha256("".join(sorted(files.hashes())).encode()).hexdigest()[:16]}


def of_predictions(labels: Labels, probabilities: np.ndarray, store: Store, rows: np.ndarray, on: str) -> Section:
    """Return a classifier's scores, confusion matrix and mistakes. The labelled images are `rows` of `store`."""
    classes, truth = labels.classes, labels.targets
    predicted = probabilities.argmax(1)
    confidence = probabilities.max(1)
    wrong = np.flatnonzero(predicted != truth)
    wrong = wrong[np.argsort(-confidence[wrong], kind="stable")]
    mistakes = [
        picture
        | {"label": classes[truth[row]], "predicted": classes[predicted[row]], "confidence": float(confidence[row])}
        for row, picture in zip(wrong, pictures_to_judge(store, rows[wrong]), strict=True)
    ]
    return of_classes(labels, predicted[None], on) | of_scored(labels.files) | {"mistakes": mistakes}


def pictures_to_judge(store: Store, rows: np.ndarray) -> list[Section]:
    """Return each row's path and picture. The first are sharpest, and the last of very many have no picture."""
    sharp = _in_detail(store, rows[:DETAILED]) if len(rows) else {}
    side = min(store.images.shape[-1], 160)
    pictures = [_picture(store, row, side) for row in rows[:PICTURED]]
    for place, image in sharp.items():
        pictures[place]["image"] = image
    return pictures + [{"path": store.files.name(row), "image": None} for row in rows[PICTURED:]]


def of_curves(curves: dict[str, list[FewLabels]]) -> Section:
    """Return named curves of accuracy against the number of labels."""
    return {"curves": {name: [asdict(point) for point in curve] for name, curve in curves.items() if curve}}


def of_skipped(skipped: list[Skipped]) -> Section:
    """Return the first of the files that could not be used, and their number."""
    return {"skipped": [asdict(item) for item in skipped[:SKIPPED]], "skipped_count": len(skipped)}


def _neighbours(features: Tensor) -> list[list[int]]:
    _, found = nearest(features[:EXAMPLES], features, NEIGHBOURS + 1)
    return [[other for other in row if other != number][:NEIGHBOURS] for number, row in enumerate(found.tolist())]


def _layout(features: Tensor) -> np.ndarray:
    """Return places (N, 2) from 0 to 1, with similar images close together."""
    unit = F.normalize(features)
    unit = unit - unit.mean(0)
    xy = F.pad(unit @ principal_axes(unit)[1], (0, 1))[:, :2].numpy()
    if len(unit) >= 100 and xy.std(0).min() > 1e-6:  # fewer show little more than their principal axes do
        from sklearn.manifold import TSNE

        xy = TSNE(init=1e-4 * xy / xy[:, 0].std(), perplexity=20, max_iter=400, random_state=0).fit_transform(
            unit.numpy()
        )
    return (xy - xy.min(0)) / (np.ptp(xy, axis=0) + 1e-12)


def _picture(store: Store, row: int, side: int = 80) -> Section:
    image = thumbnail(torch.tensor(store.images[row]), float(store.aspects[row]), side)
    return {"path": store.files.name(row), "image": image}


def _in_detail(store: Store, rows: np.ndarray) -> dict[int, str]:
    """Return pictures by their place in `rows`, from the files, since the store may hold too few pixels to judge by."""
    files = store.files.take(rows)
    side = min(DETAIL, 2 * typical_length(files))  # doubled, JPEG's blocks do not hide a small image's detail
    read = read_all(partial(store.pixels.read, side=side, quick=True), files, [], "Drawing mistakes")
    return {place: thumbnail(torch.tensor(image), aspect, side) for place, (image, aspect) in read}
