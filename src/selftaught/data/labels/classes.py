"""This module reads class labels from class folders or a sheet."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self, TypeVar

import numpy as np

from selftaught.console import say
from selftaught.data.files import Files
from selftaught.data.labels.folders import read_folder
from selftaught.data.labels.groups import complete_groups, named_only, related
from selftaught.data.labels.hints import NO_GROUPS, NO_HINTS, Hints
from selftaught.data.labels.names import check_classes
from selftaught.data.labels.sheets import read_sheet
from selftaught.errors import UserError, require


class NoClassInCommon(UserError):
    """The test labels share no class with the training labels."""


@dataclass(frozen=True)
class Labels:
    """This holds image files, each with one class and perhaps a group."""

    exclusive: ClassVar[bool] = True  # copies of a picture that have different targets contradict each other
    files: Files
    classes: tuple[str, ...]
    targets: np.ndarray  # (N,) index into classes
    groups: np.ndarray  # (N,) the group's name, or "" for an image on its own
    inferred: bool = False  # the named groups are from a column such as patient_id, which no flag named
    task: str = field(default="classify", kw_only=True)  # that they were read for

    def __len__(self) -> int:
        return len(self.files)

    @property
    def named_groups(self) -> np.ndarray:
        """Return the groups that the sheet names, without those that the parts of one file form by themselves."""
        return named_only(self.groups)

    @property
    def stated_groups(self) -> np.ndarray:
        """Return only the groups that the user has stated, in the column `group` or with a flag."""
        return np.full(len(self), "") if self.inferred else self.named_groups

    def take(self, rows: np.ndarray) -> Self:
        """Return the labels at these rows."""
        return replace(self, files=self.files.take(rows), targets=self.targets[rows], groups=self.groups[rows])

    def only(self, read: Files) -> Self:
        """Return the labels of the files in `read`, which are those that could be decoded."""
        return replace(self.take(np.flatnonzero(np.isin(self.files.names, read.names))), files=read)

    def content(self) -> list:
        """List what is to be learned of each image, for a digest."""
        return self.targets.tolist()

    def require_learnable(self) -> None:
        """Refuse these labels if a class has lost all its images."""
        missing = ", ".join(name for number, name in enumerate(self.classes) if number not in self.targets)
        require(not missing, f"No usable image is left for the class {missing!r}. Label another, or drop the class.")


AnyLabels = TypeVar("AnyLabels", bound=Labels)


def read_labels(source: str | Path, classes: Sequence[str] | None = None, hints: Hints = NO_HINTS) -> Labels:
    """Read a folder of class folders or a sheet. Test labels take the training `classes`, and match them by name."""
    path = Path(source).expanduser()
    require(path.exists(), f"{path} does not exist. Give a folder of class folders, or a CSV of path and label.")
    read = read_folder if path.is_dir() else read_sheet
    files, names, groups, inferred = read(path, classes, hints)
    # macOS spells accents in two parts.
    names, groups = ([unicodedata.normalize("NFC", name) for name in column] for column in (names, groups))
    found = sorted(set(names))
    check_classes(path, found, len(names), classes)
    if classes is None:
        require(len(found) > 1, f"{path} has only the class {found[0]!r}. Label images of at least two classes.")
        classes = found
    index = {name: number for number, name in enumerate(classes)}
    unknown = ", ".join(repr(name) for name in found if name not in index)
    if unknown:
        kind = UserError if set(found) & set(classes) else NoClassInCommon
        raise kind(f"{path} has classes that the training labels lack: {unknown}. Classes match by name.")
    if not hints.ungrouped:
        groups = complete_groups(path, files, groups)
    targets = np.array([index[name] for name in names])
    return Labels(files, tuple(classes), targets, np.array(groups, dtype=str), inferred)


def read_splits(
    train: str | Path, test: str | Path | None, classes: Sequence[str] | None = None, hints: Hints = NO_HINTS
) -> tuple[Labels, Labels | None]:
    """Return the training labels, less those whose group also has test images, and the test labels."""
    return kept_apart(lambda source, names: read_labels(source, names or classes, hints), train, test, hints)


def kept_apart(
    read: Callable[[str | Path, Sequence[str] | None], AnyLabels],
    train: str | Path,
    test: str | Path | None,
    hints: Hints,
) -> tuple[AnyLabels, AnyLabels | None]:
    """Do what `read_splits` does for labels of any kind. `read` takes a source, and the training labels' classes."""
    train_labels = read(train, None)
    if test is None:
        return train_labels, None
    require(Path(train).resolve() != Path(test).resolve(), "--train and --test are the same. Test on other images.")
    test_labels = read(test, train_labels.classes)
    if hints.ungrouped:
        return train_labels, test_labels
    shared = related(train_labels.files, train_labels.groups, test_labels.files, test_labels.groups)
    advice = f"Test on other groups or, if their images are unrelated, add --group-column {NO_GROUPS}."
    require(not shared.all(), f"Every group in {train} is also in {test}. {advice}")
    if shared.any():
        say(f"Labels that share a group with test images, kept out of training: {shared.sum():,}.")
    return train_labels.take(~shared), test_labels
