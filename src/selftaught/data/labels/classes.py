"""This module reads class labels from class folders or a CSV."""

import csv
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from selftaught.console import say
from selftaught.data.files import ARRAYS, SUFFIXES, Files, Skipped, file_finder, find_images
from selftaught.data.parts import file_of
from selftaught.data.tables import unescape
from selftaught.errors import UserError, require

COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image"),
    "label": ("label", "class", "category"),
    "group": ("group",),
}
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
TITLE_ROWS = 20  # at most, above the header


class NoClassInCommon(UserError):
    """The test labels share no class with the training labels."""


@dataclass(frozen=True)
class Labels:
    """This holds image files, each with one class and perhaps a group."""

    files: Files
    classes: tuple[str, ...]
    targets: np.ndarray  # (N,) index into classes
    groups: np.ndarray  # (N,) the group's name, or "" for an image on its own

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: np.ndarray) -> "Labels":
        """Return the labels at these rows."""
        return Labels(self.files.take(rows), self.classes, self.targets[rows], self.groups[rows])

    def only(self, read: Files) -> "Labels":
        """Return the labels of the files in `read`, which are those that could be decoded."""
        rows = np.isin(self.files.names, read.names)
        return Labels(read, self.classes, self.targets[rows], self.groups[rows])


def read_labels(source: str | Path, classes: Sequence[str] | None = None) -> Labels:
    """Read a folder of class folders or a CSV. Test labels take the training `classes`, and match them by name."""
    path = Path(source).expanduser()
    require(path.exists(), f"{path} does not exist. Give a folder of class folders, or a CSV of path and label.")
    files, names, groups = _from_folders(path) if path.is_dir() else _from_csv(path)
    # macOS spells accents in two parts.
    names, groups = ([unicodedata.normalize("NFC", name) for name in column] for column in (names, groups))
    found = sorted(set(names))
    if classes is None:
        require(len(found) > 1, f"{path} has only the class {found[0]!r}. Label images of at least two classes.")
        classes = found
    by_letters = {_letters(name): name for name in found if len(name) > 2}  # "A" and "a" may well differ
    for name in found:
        twin = by_letters.get(_letters(name), name)
        require(twin == name, f"{path} has both {name!r} and {twin!r}. Spell one class one way, or rename one.")
    unknown = ", ".join(repr(name) for name in found if name not in classes)
    if unknown:
        kind = UserError if set(found) & set(classes) else NoClassInCommon
        raise kind(f"{path} has classes that the training labels lack: {unknown}. Classes match by name.")
    index = {name: number for number, name in enumerate(classes)}
    return Labels(files, tuple(classes), np.array([index[name] for name in names]), np.array(groups, dtype=str))


def read_splits(
    train: str | Path, test: str | Path | None, classes: Sequence[str] | None = None
) -> tuple[Labels, Labels | None]:
    """Return the training labels, less those whose group also has test images, and the test labels."""
    train_labels = read_labels(train, classes)
    if test is None:
        return train_labels, None
    require(Path(train).resolve() != Path(test).resolve(), "--train and --test are the same. Test on other images.")
    test_labels = read_labels(test, train_labels.classes)
    shared = np.isin(train_labels.groups, test_labels.groups) & (train_labels.groups != "")
    require(not shared.all(), f"Every group in {train} is also in {test}. Test on other groups.")
    if shared.any():
        say(f"Labels that share a group with test images, kept out of training: {shared.sum():,}.")
    return train_labels.take(~shared), test_labels


def _letters(name: str) -> str:
    """Return the name without case, and with every run of spaces, non-breaking ones too, as one."""
    return " ".join(name.casefold().split())


def _from_folders(path: Path) -> tuple[Files, list[str], list[str]]:
    found = find_images(path)
    names = [name for name in found if "/" in name]
    require(names, f"{path} has no class folders. Put each class in a folder, or give a CSV of path and label.")
    folders = [name.partition("/")[0] for name in names]
    tops = sorted(set(folders))
    if {top.lower() for top in tops} <= SPLITS and all(name.count("/") > 1 for name in names):
        train = next((top for top in tops if top.lower().startswith("train")), tops[0])
        raise UserError(f"{path} holds splits ({', '.join(tops)}), not classes. Give one, such as {path / train}.")
    loose = [Skipped(name, "not in a class folder") for name in found if "/" not in name]
    return Files.of(path, names, found.skipped + loose), folders, [""] * len(names)


def _from_csv(path: Path) -> tuple[Files, list[str], list[str]]:
    rows: dict[str, tuple[str, str, str, int]] = {}  # by the file's real path: name, label, group, line
    find = file_finder(path.parent)
    for line, name, label, group in _csv_rows(path):
        if not label:  # not labelled yet
            continue
        if (existing := find(name)) is None:
            raise UserError(f"{path}, row {line}: there is no file {name!r}. Paths are relative to the CSV's folder.")
        _, earlier, _, first = rows.setdefault(os.path.realpath(path.parent / existing), (existing, label, group, line))
        require(earlier == label, f"{path}, rows {first} and {line}: {name!r} is {earlier!r} and {label!r}. Keep one.")
    require(rows, f"{path} has no labels yet. Fill in its label column.")
    names, labels, groups, _ = zip(*sorted(rows.values()), strict=True)
    return Files.of(path.parent, names), list(labels), list(groups)


def _csv_rows(path: Path) -> Iterator[tuple[int, str, str, str]]:
    """Yield (row number, path, label, group), using the separator under which the header makes sense."""
    for mark in ",;\t":
        top = [[cell.strip().lower() for cell in row] for row in islice(_table(path, mark), TITLE_ROWS)]
        if layout := _layout(top, path):
            first, columns, width = layout
            for line, row in islice(enumerate(_table(path, mark), 1), first, None):
                name, label, group = (unescape("".join(row[at : at + 1]).strip()) for at in columns)
                if any(end in label + group for end in "\r\n"):
                    problem = f"{path}, row {line}: a cell runs over several lines."
                    raise UserError(f"{problem} Join them, or close its quotes.")
                if label and "".join(row[width:]).strip():
                    raise UserError(
                        f"{path}, row {line} has more cells than row {max(first, 1)}. Name every column in a header, "
                        f"and put quotes around a cell that holds {mark!r}."
                    )
                yield line, name, label, group
            return
    raise UserError(f"{path} needs a header row with the columns path and label, and optionally group.")


def _table(path: Path, mark: str) -> Iterator[list[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = iter(partial(file.readline, 2**20), "")  # bounded, in case it is some huge other file
            yield from csv.reader(lines, delimiter=mark, skipinitialspace=True)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not a UTF-8 CSV file. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise UserError(f"Cannot read {path} as CSV ({error}). Look for a quote that is not closed.") from None


def _layout(top: list[list[str]], path: Path) -> tuple[int, list[int], int] | None:
    """Return the first row of data; the columns of path, label and group, with -1 for an absent one; and the width."""
    for number, cells in enumerate(top):
        columns = [next((cells.index(name) for name in names if name in cells), -1) for names in COLUMNS.values()]
        if min(columns[:2]) >= 0:
            twice = [cells[at] for at in columns if at >= 0 and cells.count(cells[at]) > 1]
            require(not twice, f"{path} has two columns named {''.join(twice[:1])}. Rename one.")
            return number + 1, columns, len(cells)
        if min(columns[0], columns[2]) >= 0:  # a header without labels, not a title
            return None
        if len(cells) == 2 and file_of(cells[0]).endswith((*SUFFIXES, ARRAYS)):  # no header
            return number, [0, 1, -1], 2
    return None
