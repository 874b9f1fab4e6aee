"""The model that users get: weights, preprocessing and class names, and its folder on disk."""

from pathlib import Path
from typing import Any

from torch import nn

from selftaught.model.answers import Answers, Embeddings, Estimates, LabelProbabilities, Predictions
from selftaught.model.folder import save
from selftaught.model.network import Model, Preprocessing
from selftaught.model.registry import open_model
from selftaught.model.text import TextModel, is_text, open_text_model

__all__ = [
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
    """Return the `Model` or `TextModel` in a run folder, or a stock one such as `public:resnet18`, for RGB images.

    One trained on your own module needs that `backbone` again.
    """
    return open_text_model(path, device) if is_text(path) else open_model(path, None, None, backbone, device)
