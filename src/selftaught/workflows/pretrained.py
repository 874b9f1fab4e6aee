"""What pretraining returns, on images or on text."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from selftaught.data.files import Skipped
from selftaught.engine import Outcome
from selftaught.engine.monitors import Row
from selftaught.method import Trainable
from selftaught.workflows import verdicts


@dataclass(frozen=True)
class Pretrained:
    out: str
    images: int  # or sentences
    skipped: list[Skipped]
    method: str
    backbone: str
    size: int  # pixels, or tokens
    steps: int
    epochs: float
    images_per_second: float
    before: Row  # the monitors' figures for the starting weights
    after: Row
    warnings: list[str]
    task: Row = field(default_factory=dict)  # the method's own scores; `held_out` is 1 if they are on `test`
    verdict: str = ""

    @classmethod
    def of(
        cls,
        outcome: Outcome,
        out: Path,
        images: int,
        skipped: list[Skipped],
        kind: type[Trainable],
        backbone: str,
        size: int,
    ) -> Self:
        return cls(
            out=str(out),
            images=images,
            skipped=skipped,
            method=kind.name,
            backbone=backbone,
            size=size,
            steps=outcome.steps,
            epochs=outcome.epochs,
            images_per_second=outcome.images_per_second,
            before=outcome.history[0],
            after=outcome.history[-1],
            warnings=outcome.warnings,
            task=outcome.task,
            verdict=verdicts.on_pretraining(outcome, kind.task),
        )
