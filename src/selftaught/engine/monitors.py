"""Watching a run without labels, and saying plainly when it has gone wrong."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from selftaught.data.batches import Source
from selftaught.data.files import sample_rows
from selftaught.evaluation import effective_rank, spread
from selftaught.model import Model
from selftaught.views import resize, unit_range

Row = dict[str, float]
MONITOR_IMAGES = 256
CALIBRATION_IMAGES = 1024


def whole_images(source: Source, items: np.ndarray, size: int) -> Iterator[Tensor]:
    """Unaugmented batches of even length, so that batch norm never meets a lone image."""
    for part in np.array_split(items, math.ceil(len(items) / max(32, min(256, 2**20 // size**2)))):
        yield resize(unit_range(source.batch(part)["images"]), size)


def calibrate(model: Model, source: Source, count: int = CALIBRATION_IMAGES) -> Tensor:
    return model.calibrate(whole_images(source, sample_rows(len(source), count), model.preprocessing.size))


class Monitor:
    """Measures a calibrated copy of the model on a fixed sample. `score` adds figures that need labels."""

    def __init__(self, model: Model, source: Source, score: Callable[[Model], Row] | None = None) -> None:
        self.model, self.source, self.score = model, source, score
        self.seconds = 0.0  # that the last check took

    def __call__(self) -> Row:
        began = time.perf_counter()
        model = copy.deepcopy(self.model)
        features = calibrate(model, self.source, MONITOR_IMAGES)
        row = {"spread": spread(features), "rank": effective_rank(features)} | (self.score(model) if self.score else {})
        self.seconds = time.perf_counter() - began
        return row


def diagnose(history: list[Row], chance: float | None, images: int) -> list[str]:
    """What is wrong with the run as it stands."""
    remedy = "Lower the rate (--set lr=...) or the weight decay (--set weight_decay=...)."
    checks = [row for row in history if "spread" in row]
    if checks and checks[-1]["spread"] < 0.02:
        return [
            f"The features have collapsed: all images get nearly the same vector (spread {checks[-1]['spread']:.3f}; "
            f"healthy runs are above 0.1). Check that the images differ. {remedy}"
        ]
    if checks and images >= 32 and checks[-1]["rank"] < 2.5:
        return [f"The features have collapsed to about {checks[-1]['rank']:.0f} dimensions. {remedy}"]
    losses = [row["loss"] for row in history if "loss" in row]
    if chance is None or len(losses) < 10 or history[-1]["step"] < 50:
        return []
    early, late = statistics.mean(losses[: len(losses) // 5]), statistics.mean(losses[-(len(losses) // 5) :])
    if late > 0.98 * chance or (late > 0.995 * early and late > 0.8 * chance):
        return [
            f"Training has stalled: the loss went from {early:.2f} to {late:.2f}, and chance is {chance:.2f}. Try a "
            "rate ten times higher or lower (--set lr=...), milder views (--domain upright), or a longer run."
        ]
    return []
