"""Labels, from class folders or a CSV."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from selftaught.console import say
from selftaught.data.files import ARRAYS, SUFFIXES, Files, Skipped, find_images
from selftaught.data.parts import file_of
from selftaught.data.tables import unescape
from selftaught.errors import UserError, require

COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image"),
    "label": ("label", "class", "category"),
    "group": ("group",),
}


class NoClassInCommon(UserError):
    """The test labels share no class with the training labels."""


@dataclass(frozen=True)
class Labels:
    files: Files
    classes: tuple[str, ...]
    targets: np.ndarray  # (N,) index into classes
    groups: np.ndarray  # (N,) the group's name, or "" for an image on its own

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: np.ndarray) -> "Labels":
        return Labels(self.files.take(rows), self.classes, self.targets[rows], self.groups[rows])

    def only(self, read: Files) -> "Labels":
        """The labels of the files that could be read."""
        rows = np.isin(self.files.names, read.names)
        return Labels(read, self.classes, self.targets[rows], self.groups[rows])


def read_labels(source: str | Path, classes: Sequence[str] | None = None) -> Labels:
    """Read a folder of class folders or a CSV. Test labels take the training `classes`, and match them by name."""
    path = Path(source).expanduser()
    require(path.exists(), f"{path} does not exist. Give a folder of class folders, or a CSV of path and label.")
    files, names, groups = _from_folders(path) if path.is_dir() else _from_csv(path)
    names = [unicodedata.normalize("NFC", name) for name in names]  # macOS spells accents in two parts
    found = sorted(set(names))
    if classes is None:
        require(len(found) > 1, f"{path} has only the class {found[0]!r}. Label images of at least two classes.")
        classes = found
    by_letters = {name.casefold(): name for name in found if len(name) > 2}  # "A" and "a" may well differ
    for name in found:
        twin = by_letters.get(name.casefold(), name)
        require(twin == name, f"{path} has both {name!r} and {twin!r}. Spell one class one way, or rename one.")
    strangers = ", ".join(repr(name) for name in found if name not in classes)
    if strangers:
        kind = UserError if set(found) & set(classes) else NoClassInCommon
        raise kind(f"{path} has classes that the training labels lack: {strangers}. Classes match by name.")
    index = {name: number for number, name in enumerate(classes)}
    return Labels(files, tuple(classes), np.array([index[name] for name in names]), np.array(groups, dtype=str))


def read_splits(
    train: str | Path, test: str | Path | None, classes: Sequence[str] | None = None
) -> tuple[Labels, Labels | None]:
    """Training labels, less those whose group also has test images; and the test labels."""
    known = read_labels(train, classes)
    if test is None:
        return known, None
    require(Path(train).resolve() != Path(test).resolve(), "--train and --test are the same. Test on other images.")
    asked = read_labels(test, known.classes)
    shared = np.isin(known.groups, asked.groups) & (known.groups != "")
    require(not shared.all(), f"Every group in {train} is also in {test}. Test on other groups.")
    if shared.any():
        say(f"Labels that share a group with test images, kept out of training: {shared.sum():,}.")
    return known.take(~shared), asked


def _from_folders(path: Path) -> tuple[Files, list[str], list[str]]:
    found = find_images(path)
    names = [name for name in found if "/" in name]
    require(names, f"{path} has no class folders. Put each class in a folder, or give a CSV of path and label.")
    loose = [Skipped(name, "not in a class folder") for name in found if "/" not in name]
    return Files.of(path, names, found.skipped + loose), [name.partition("/")[0] for name in names], [""] * len(names)


def _from_csv(path: Path) -> tuple[Files, list[str], list[str]]:
    rows: dict[str, tuple[str, str, str, int]] = {}  # by the file's real path: name, label, group, line
    for line, name, label, group in _csv_rows(path):
        if not label:  # not labelled yet
            continue
        spellings = (name, name.replace("\\", "/"))
        forms = [*spellings, *(unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD"))]
        existing = next((form for form in forms if (path.parent / file_of(form)).is_file()), None)
        if existing is None:
            raise UserError(f"{path}, row {line}: there is no file {name!r}. Paths are relative to the CSV's folder.")
        _, earlier, _, first = rows.setdefault(os.path.realpath(path.parent / existing), (existing, label, group, line))
        require(earlier == label, f"{path}, rows {first} and {line}: {name!r} is {earlier!r} and {label!r}. Keep one.")
    require(rows, f"{path} has no labels yet. Fill in its label column.")
    names, labels, groups, _ = zip(*sorted(rows.values()), strict=True)
    return Files.of(path.parent, names), list(labels), list(groups)


def _csv_rows(path: Path) -> Iterator[tuple[int, str, str, str]]:
    """(row number, path, label, group), with the separator under which the header makes sense."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        tables = [list(csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)) for mark in ",;\t"]
    except (UnicodeDecodeError, csv.Error):
        raise UserError(f"{path} is not a UTF-8 CSV file. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    for table in tables:
        if layout := _layout(table):
            first, columns = layout
            for line, row in enumerate(table[first:], first + 1):
                name, label, group = (unescape("".join(row[at : at + 1]).strip()) for at in columns)
                yield line, name, label, group
            return
    raise UserError(f"{path} needs a header row with the columns path and label, and optionally group.")


def _layout(table: list[list[str]]) -> tuple[int, list[int]] | None:
    """The first row of data, and the columns of path, label and group; -1 for one that is absent."""
    for number, row in enumerate(table[:20]):
        cells = [cell.strip().lower() for cell in row]
        columns = [next((cells.index(name) for name in names if name in cells), -1) for names in COLUMNS.values()]
        if min(columns[:2]) >= 0:
            return number + 1, columns
        if len(cells) == 2 and cells[0].endswith((*SUFFIXES, ARRAYS)):  # no header
            return number, [0, 1, -1]
    return None
