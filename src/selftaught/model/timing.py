"""Timing a model, for commands that plan their work by the clock."""

import time

import torch

from selftaught.model.network import Model


def seconds_per_image(model: Model, batch_size: int | None = None) -> float:
    """Measure how long the model takes to embed one image. The first batch, which claims memory, does not count."""
    size = model.preprocessing.size
    batch = torch.zeros(batch_size or model.batch_size(), model.architecture.channels, size, size)
    model.features([batch], model.summary_of)
    began = time.perf_counter()
    model.features([batch], model.summary_of)
    return (time.perf_counter() - began) / len(batch)
