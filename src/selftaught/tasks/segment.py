"""Segmentation: a class for every pixel."""

import statistics
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from selftaught.atomic import replacing
from selftaught.data.files import Files
from selftaught.data.labels.masks import Masked, read_masked
from selftaught.data.parallel import read_all
from selftaught.evaluation.dense import overlaps
from selftaught.method.supervised.dense import Segment
from selftaught.model.dense import Locator, PatchSegmenter, Segmenter
from selftaught.runs.folder import Run
from selftaught.runs.outputs import claim_pictures, remember
from selftaught.settings import convert
from selftaught.tasks.base import Assessment, Guard, Written
from selftaught.tasks.dense import DRAWN, DenseSplit, DenseTask, backdrop, locate
from selftaught.tasks.label_order import keep_label_order
from selftaught.tasks.mask_guard import MaskGuard
from selftaught.views.overlays import with_mask


class SegmentMasks(DenseTask[Masked]):
    """Labels are a folder of images beside a folder of masks. The metric is the mean intersection over union."""

    name = "segment"
    method = Segment
    nets = (Segmenter, PatchSegmenter)
    advice = "\nIf these values number the objects in an image, and are not classes, add --set binary=true."

    def read_one(self, source: str | Path, settings: dict[str, Any], like: Masked | None) -> Masked:
        return read_masked(source, convert("binary", settings.get("binary", False), bool), like)

    def targets(self, labels: Masked, side: int) -> np.ndarray:
        return np.stack(
            [mask for _, mask in read_all(partial(labels.read, side=side), labels.masks, [], "Reading masks")]
        )

    def truth(self, labels: Masked) -> list:
        return list(labels.masks.hashes())

    def guard(self, train: DenseSplit, run: Run) -> Guard:
        """A run that a release up to 0.3.0 began has trained on every mask, and carries on as it began."""
        return MaskGuard.of(train, run) if keep_label_order(run) else Guard(train, train)

    def score(self, net: Locator, labels: Masked) -> Assessment:
        skipped = list(labels.files.skipped)
        pictures: dict[str, list[str]] = {"true": [], "found": []}

        def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for row, found in locate(net, labels.files, skipped):
                truth = labels.read(labels.masks.root / labels.masks.name(row))
                if len(pictures["true"]) < DRAWN:
                    pictures["true"].append(with_mask(backdrop(net, labels.files, row), truth))
                    pictures["found"].append(with_mask(backdrop(net, labels.files, row), found))
                yield truth, found

        iou = overlaps(pairs(), labels.classes)
        miou = statistics.mean(iou.values())
        verdict = f"On the test images, the mean intersection over union is {miou:.1%}."
        return Assessment(verdict, {"miou": miou, "iou": iou}, {"pictures": pictures}, skipped)

    def predict(self, net: Locator, files: Files, out: Path, **options: Any) -> Written:
        """Write a PNG for each image, with the values or colours that the training masks had."""
        paths = claim_pictures(out, files, ".png")
        values = _mask_values(net.options.classes)
        skipped = list(files.skipped)
        counts = Counter[str]()
        for row, mask in locate(net, files, skipped):
            with replacing(paths[row]) as part:
                Image.fromarray(values[mask]).save(part, "PNG")
            remember(paths[row], "predict")
            counts.update(net.options.classes[number] for number in np.unique(mask))
        return Written(len(files) + len(files.skipped) - len(skipped), counts, skipped)


def _mask_values(classes: tuple[str, ...]) -> np.ndarray:
    if any(name.startswith("#") for name in classes):
        return np.array([ImageColor.getrgb(name) if name[0] == "#" else [int(name)] * 3 for name in classes], np.uint8)
    if classes == ("0", "1"):  # it would look black
        return np.array([0, 255], np.uint8)
    values = list(map(int, classes))
    return np.array(values, np.uint8 if max(values) < 256 else np.uint16)
