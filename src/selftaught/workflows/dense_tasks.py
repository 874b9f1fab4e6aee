"""How segmentation and detection differ for `finetune`: in their labels, their targets and their scores."""

import hashlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from selftaught.data.files import Files, Skipped
from selftaught.data.labels.coco import Boxed, read_coco
from selftaught.data.labels.masks import Masked, read_masked
from selftaught.data.parallel import read_all
from selftaught.evaluation.dense import average_precision, overlaps
from selftaught.extras import need_extra
from selftaught.method.supervised.dense import Dense, Detect, Segment
from selftaught.model.dense import Locator
from selftaught.views.overlays import with_boxes, with_mask
from selftaught.workflows.locating import CONFIDENT, locate

DRAWN = 4
Marks = tuple[dict[str, Any], dict[str, list[str]]]  # the scores, and the true and the found as pictures


@dataclass(frozen=True)
class Annotated:
    """Images with masks or with boxes."""

    method: ClassVar[type[Dense]]
    labels: Any

    @classmethod
    def read(cls, source: str | Path, binary: bool, like: Any = None) -> Self:
        """Test labels take their classes from the `labels` that they are `like`."""
        raise NotImplementedError

    def targets(self, side: int) -> np.ndarray:
        """What training reads beside images that are stored at this side."""
        raise NotImplementedError

    def truth(self) -> list:
        """Plain values that change when the labels do."""
        raise NotImplementedError

    def mark(self, net: Locator, skipped: list[Skipped]) -> Marks:
        raise NotImplementedError

    def summary(self) -> str:
        return f"{len(self.classes)} classes: {', '.join(self.classes[:12])}"

    @property
    def files(self) -> Files:
        return self.labels.files

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labels.classes

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.labels.take(rows))

    def digest(self) -> str:
        return hashlib.sha256(repr((list(self.files.hashes()), self.truth())).encode()).hexdigest()[:16]

    def image(self, net: Locator, row: int) -> torch.Tensor:
        return torch.tensor(net.net.preprocessing.pixels.read(self.files.root / self.files.name(row), 192)[0])


class WithMasks(Annotated):
    method = Segment
    labels: Masked

    @classmethod
    def read(cls, source: str | Path, binary: bool, like: Masked | None = None) -> Self:
        return cls(read_masked(source, binary, like))

    def targets(self, side: int) -> np.ndarray:
        read = partial(self.labels.read, side=side)
        return np.stack([mask for _, mask in read_all(read, self.labels.masks, [], "Reading masks")])

    def truth(self) -> list:
        return list(self.labels.masks.hashes())

    def summary(self) -> str:
        advice = "\nIf these values number the objects in an image, and are not classes, add --set binary=true."
        return super().summary() + advice * (len(self.classes) > 2)

    def mark(self, net: Locator, skipped: list[Skipped]) -> Marks:
        pictures: dict[str, list[str]] = {"true": [], "found": []}

        def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for row, found in locate(net, self.files, skipped):
                truth = self.labels.read(self.labels.masks.root / self.labels.masks.name(row))
                for drawn, mask in zip(pictures.values(), (truth, found), strict=True):
                    drawn += [with_mask(self.image(net, row), mask)] if len(drawn) < DRAWN else []
                yield truth, found

        iou = overlaps(pairs(), self.classes)
        return {"miou": statistics.mean(iou.values()), "iou": iou}, pictures


class WithBoxes(Annotated):
    method = Detect
    labels: Boxed

    @classmethod
    def read(cls, source: str | Path, binary: bool, like: Boxed | None = None) -> Self:
        need_extra("detect", "pycocotools")
        return cls(read_coco(source, like))

    def targets(self, side: int) -> np.ndarray:
        return self.labels.padded()

    def truth(self) -> list:
        return [boxes.tolist() for boxes in self.labels.boxes]

    def mark(self, net: Locator, skipped: list[Skipped]) -> Marks:
        found, true = dict(locate(net, self.files, skipped)), dict(enumerate(self.labels.boxes))
        sure = {row: boxes[boxes[:, 5] >= CONFIDENT] for row, boxes in list(found.items())[:DRAWN]}
        pictures = {
            name: [with_boxes(self.image(net, row), boxes[row], tuple(self.labels.shapes[row])) for row in sure]
            for name, boxes in (("true", true), ("found", sure))
        }
        ap, ap50 = average_precision([true[row] for row in found], list(found.values()))
        return {"ap": ap, "ap50": ap50}, pictures


TASKS: dict[str, type[Annotated]] = {kind.method.name: kind for kind in (WithMasks, WithBoxes)}
