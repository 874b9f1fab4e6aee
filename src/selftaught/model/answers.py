"""What a model gives for a set of images."""

from dataclasses import dataclass

import numpy as np

from selftaught.data.files import Files, Skipped
from selftaught.errors import UserError


@dataclass(frozen=True)
class Embeddings:
    """Embeddings hold one vector for each image that could be read, in the order of `paths`."""

    files: Files  # those that were read; `files.skipped` has the others
    vectors: np.ndarray  # (N, width), float32

    @property
    def paths(self) -> list[str]:
        return list(self.files)

    @property
    def skipped(self) -> list[Skipped]:
        return self.files.skipped

    def require_some(self) -> "Embeddings":
        """Return these embeddings, or raise an error if no image could be read."""
        if not len(self.files):
            raise self.files.none_readable(self.skipped)
        return self

    def require_all(self, files: Files) -> "Embeddings":
        """Return these embeddings, or raise an error if any of `files` could not be read."""
        if len(self.files) < len(files):
            item = self.skipped[-1]
            raise UserError(f"Cannot use {files.root / item.path}: {item.reason}. Mend it, or leave it out.")
        return self


@dataclass(frozen=True)
class Predictions:
    """Predictions hold each class's probability for each image that could be read, in the order of `paths`."""

    files: Files
    classes: tuple[str, ...]
    probabilities: np.ndarray  # (N, classes)

    @property
    def paths(self) -> list[str]:
        return list(self.files)

    @property
    def labels(self) -> list[str]:
        """This is the likeliest class of each image."""
        return [self.classes[number] for number in self.probabilities.argmax(1)]

    @property
    def confidences(self) -> np.ndarray:
        """This is the probability of each image's likeliest class."""
        return self.probabilities.max(1)
