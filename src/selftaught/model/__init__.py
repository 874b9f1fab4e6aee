"""The model that users get: weights, preprocessing and class names, and its folder on disk."""

from selftaught.model.folder import load, save
from selftaught.model.network import Embeddings, Model, Predictions, Preprocessing

__all__ = ["Embeddings", "Model", "Predictions", "Preprocessing", "load", "save"]
