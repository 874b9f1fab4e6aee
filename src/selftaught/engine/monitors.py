"""Watching a run without labels."""

import copy
import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from selftaught.data.batches import Source
from selftaught.evaluation import effective_rank, spread
from selftaught.method import Trainable
from selftaught.model import Model
from selftaught.model.calibration import MONITOR_IMAGES, calibrate
from selftaught.views import Dice

Row = dict[str, float]
TASK_SAMPLE = 1024  # images or sentences that a method's own task is scored on, at most


def health(features: Tensor) -> Row:
    """Return the spread and the effective rank of `features` (N, width). Both fall when training collapses."""
    return {"spread": spread(features), "rank": effective_rank(features)}


def check_health(model: Model, source: Source, score: Callable[[Model], Row] | None) -> Row:
    """Return the `health` of a calibrated copy of the model on a fixed sample, and any figures from `score`."""
    model = copy.deepcopy(model)
    return health(calibrate(model, source, MONITOR_IMAGES)) | (score(model) if score else {})


class Monitor:
    """A monitor measures the model during training, and times itself so that the plan can allow for it."""

    def __init__(self, measure: Callable[[], Row]) -> None:
        self.measure = measure
        self.seconds = 0.0  # that the last check took

    def __call__(self) -> Row:
        began = time.perf_counter()
        row = self.measure()
        self.seconds = time.perf_counter() - began
        return row


@torch.no_grad()
def score_own_task(method: Trainable, source: Source, count: int) -> tuple[Row, dict[str, Tensor]]:
    """Return the method's own scores on about `count` images, and its pictures of the first few."""
    items = source.order(np.random.default_rng(0))[:count]
    rows = []
    pictures: dict[str, Tensor] = {}
    method.eval()
    for part in np.array_split(items, math.ceil(len(items) / 64)):
        batch = source.batch(part)
        views = method.views(batch, Dice(batch["index"]))
        rows.append(method.scores(views, batch))
        pictures = pictures or method.pictures(views)
    return {name: statistics.mean(float(row[name]) for row in rows) for name in rows[0]}, pictures
