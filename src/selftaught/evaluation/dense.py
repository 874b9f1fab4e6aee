"""This module scores masks and boxes."""

import contextlib
import io
from collections.abc import Iterable, Sequence

import numpy as np


def overlaps(pairs: Iterable[tuple[np.ndarray, np.ndarray]], classes: Sequence[str]) -> dict[str, float]:
    """Return the intersection over union of each class that occurs, over all pixels of all (true, predicted) masks."""
    from sklearn.metrics import jaccard_score

    count = len(classes)
    confusion = np.zeros(count**2, int)  # (true class, predicted class), flattened
    for truth, guess in pairs:
        confusion += np.bincount((truth.astype(int) * count + guess)[truth < count], minlength=count**2)
    seen = np.flatnonzero(confusion)
    truth, guess = np.divmod(seen, count)
    scores = jaccard_score(truth, guess, sample_weight=confusion[seen], average=None)
    return {classes[number]: float(score) for number, score in zip(np.union1d(truth, guess), scores, strict=True)}


def average_precision(truth: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return COCO's average precision over overlaps of 0.5 to 0.95, and at 0.5.

    Each image has rows of x, y, width, height and class, which end in 1 for a true crowd, or a found box's confidence.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def indexed(images: Sequence[np.ndarray], last: str) -> COCO:
        rows = [(image, *row) for image, boxes in enumerate(images) for row in boxes.tolist()]
        annotations = [
            {"id": number, "image_id": image, "bbox": [x, y, w, h], "area": w * h, "category_id": int(label), last: end}
            for number, (image, x, y, w, h, label, end) in enumerate(rows, 1)
        ]
        dataset = COCO()
        dataset.dataset = {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": int(label)} for label in np.unique(np.concatenate(truth)[:, 4])],
            "annotations": annotations,
        }
        dataset.createIndex()
        return dataset

    with contextlib.redirect_stdout(io.StringIO()):
        scoring = COCOeval(indexed(truth, "iscrowd"), indexed(found, "score"), "bbox")
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return float(scoring.stats[0]), float(scoring.stats[1])
