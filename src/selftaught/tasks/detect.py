"""Detection: a box and a class for every object."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from selftaught.data.files import Files
from selftaught.data.labels.coco import Boxed, read_coco
from selftaught.data.tables import write_csv
from selftaught.evaluation.dense import average_precision
from selftaught.extras import need_extra
from selftaught.method.supervised.dense import Detect
from selftaught.model.dense import Detector, Locator
from selftaught.runs.outputs import claim, remember, unedited
from selftaught.tasks.base import Assessment, Written
from selftaught.tasks.dense import DRAWN, DenseTask, backdrop, locate
from selftaught.views.overlays import with_boxes

CONFIDENT = 0.4  # the least confidence of a box that is written or drawn


class DetectBoxes(DenseTask[Boxed]):
    """Labels are a COCO JSON file, and the metric is COCO's average precision."""

    name = "detect"
    method = Detect
    nets = (Detector,)

    def read_one(self, source: str | Path, settings: dict[str, Any], like: Boxed | None) -> Boxed:
        need_extra("detect", "pycocotools")
        return read_coco(source, like)

    def targets(self, labels: Boxed, side: int) -> np.ndarray:
        return labels.padded()

    def truth(self, labels: Boxed) -> list:
        return [boxes.tolist() for boxes in labels.boxes]

    def score(self, net: Locator, labels: Boxed) -> Assessment:
        skipped = list(labels.files.skipped)
        found = dict(locate(net, labels.files, skipped))
        pictures: dict[str, list[str]] = {"true": [], "found": []}
        for row in list(found)[:DRAWN]:
            for name, boxes in (("true", labels.boxes[row]), ("found", _confident(found[row]))):
                pictures[name].append(with_boxes(backdrop(net, labels.files, row), boxes, tuple(labels.shapes[row])))
        ap, ap50 = average_precision([labels.boxes[row] for row in found], list(found.values()))
        verdict = f"On the test images, COCO's AP is {ap:.1%}, and {ap50:.1%} at an overlap of a half."
        return Assessment(verdict, {"ap": ap, "ap50": ap50}, {"pictures": pictures}, skipped)

    def predict(self, net: Detector, files: Files, out: Path, **options: Any) -> Written:
        """Write a CSV with a row for each box, in pixels."""
        claim(out, [".csv"], unedited("predict"))
        classes = net.options.classes
        skipped = list(files.skipped)
        found = {row: _confident(boxes) for row, boxes in locate(net, files, skipped)}
        rows = (
            (files.name(row), classes[int(label)], round(confidence, 4), *(round(value, 1) for value in box))
            for row, boxes in found.items()
            for *box, label, confidence in boxes.tolist()
        )
        if found:
            write_csv(out, ("path", "label", "confidence", "x", "y", "width", "height"), rows)
            remember(out, "predict")
        counts = Counter(classes[int(label)] for boxes in found.values() for label in set(boxes[:, 4]))
        return Written(len(found), counts, skipped)


def _confident(boxes: np.ndarray) -> np.ndarray:
    return boxes[boxes[:, 5] >= CONFIDENT]  # (found, 6): x, y, width, height, class, confidence
