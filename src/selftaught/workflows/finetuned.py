"""What fine-tuning returns, for any task."""

from dataclasses import dataclass

from selftaught.data.files import Skipped


@dataclass(frozen=True)
class Finetuned:
    out: str
    classes: list[str]
    labels: int
    skipped: list[Skipped]
    steps: int
    images_per_second: float
    warnings: list[str]
    accuracy: float | None = None  # this and the rest are on the test images, if there are any
    balanced_accuracy: float | None = None
    recall: dict[str, float] | None = None
    miou: float | None = None  # this and the next: of a segmenter
    iou: dict[str, float] | None = None
    ap: float | None = None  # this and the next: of a detector, as COCO defines them
    ap50: float | None = None

    def verdict(self) -> str:
        """Of a segmenter or a detector."""
        if self.miou is not None:
            return f"On the test images, the mean intersection over union is {self.miou:.1%}."
        if self.ap is not None:
            return f"On the test images, COCO's AP is {self.ap:.1%}, and {self.ap50:.1%} at an overlap of a half."
        return "The model is trained, but not measured: give --test."
