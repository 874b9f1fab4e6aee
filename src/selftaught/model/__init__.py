"""The model that users get: weights, preprocessing and class names, and its folder on disk."""

from pathlib import Path
from typing import Any

from torch import nn

from selftaught.model.anomaly import Anomalies, AnomalyModel, load_anomaly_model
from selftaught.model.answers import Answers, Embeddings, Estimates, LabelProbabilities, Predictions
from selftaught.model.folder import save
from selftaught.model.network import Model, Preprocessing
from selftaught.model.registry import open_model
from selftaught.model.task_nets import saved_kind
from selftaught.model.text import TextModel, is_text, open_text_model

__all__ = [
    "Anomalies",
    "AnomalyModel",
    "Answers",
    "Embeddings",
    "Estimates",
    "LabelProbabilities",
    "Model",
    "Predictions",
    "Preprocessing",
    "TextModel",
    "load",
    "save",
]


def load(path: str | Path, *, backbone: str | nn.Module | None = None, device: str | None = None) -> Any:
    """Return a run's `Model`, `AnomalyModel` or `TextModel`, or a stock one for RGB, such as `public:resnet18`.

    One trained on your own module needs that `backbone` again.
    """
    if saved_kind(path) == AnomalyModel.kind:
        return load_anomaly_model(path, backbone, device)
    return open_text_model(path, device) if is_text(path) else open_model(path, None, None, backbone, device)
