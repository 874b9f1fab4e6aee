"""Fitting batch norm's statistics to whole images, as opposed to the distorted views that training sees."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from selftaught.data.batches import Source
from selftaught.data.files import sample_rows
from selftaught.model.network import Model
from selftaught.nets.norms import rebase_norms
from selftaught.views import resize, unit_range

MONITOR_IMAGES = 256
CALIBRATION_IMAGES = 1024


def whole_images(source: Source, items: np.ndarray, size: int) -> Iterator[Tensor]:
    """Yield unaugmented batches of about equal length, so that batch norm never meets a lone image."""
    for part in np.array_split(items, math.ceil(len(items) / max(32, min(256, 2**20 // size**2)))):
        yield resize(unit_range(source.batch(part)["images"]), size)


def calibrate(model: Model, source: Source, count: int = CALIBRATION_IMAGES) -> Tensor:
    """Measure batch norm's statistics on a fixed sample of `count` whole images, and return their features."""
    return model.calibrate(whole_images(source, sample_rows(len(source), count), model.preprocessing.size))


def rebase(model: Model, source: Source) -> None:
    """Move the backbone's batch norm statistics to these images without changing what it computes.

    It uses the monitors' sample, so that their first figures are those of the weights as they came.
    """
    batches = whole_images(source, sample_rows(len(source), MONITOR_IMAGES), model.preprocessing.size)
    rebase_norms(model.backbone, lambda: model.features(batches))
