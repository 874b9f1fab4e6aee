"""The labels in a sheet, by image: one class in a column of names, or several labels in columns of 0 and 1."""

import os
import posixpath
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from selftaught.active.notes import Notes
from selftaught.active.sheet import Cell, Sheet
from selftaught.data.files import Files
from selftaught.data.labels.columns import ASIDE, cell_at, find_columns, key, mark, names_a_file
from selftaught.data.labels.hints import Hints
from selftaught.data.labels.names import NO_LABEL, spelling
from selftaught.data.labels.sheets import SEVERAL
from selftaught.errors import UserError, require

PICKED = "picked"  # the column that tells how an image came to be labelled
RANDOM = "at random"
SKIPPED = "skipped"
LONGEST_NAME = 100


@dataclass(frozen=True)
class Answer:
    """What is known of one image. `marks` says which classes it has, or lacks; it is empty if it has no label."""

    marks: dict[str, bool] = field(default_factory=dict)
    picked: Literal["", "at random", "skipped"] = ""


@dataclass(frozen=True)
class Change:
    """A new answer for an image, with the answer that its sender believes it to replace."""

    name: str
    was: Answer
    now: Answer


class Record(ABC):
    """The answers for `files`, in the order of the sheet's rows. Rows of other images are left alone."""

    task: str  # as `fit` names it

    def __init__(self, path: Path, files: Files, notes: Notes, hints: Hints) -> None:
        self.sheet = Sheet(path, files.root, hints.path_column, notes.journal)
        foreign = {self.sheet.get(each, PICKED) for each in self.sheet.paths()} - {"", RANDOM, SKIPPED}
        require(not foreign, f"{path} has a column {PICKED} of its own, a name that labelling needs. Rename it.")
        self.notes = notes
        self.hints = hints
        self.folder = Path(os.path.relpath(files.root.resolve(), self.sheet.start)).as_posix()
        self.names = {self.sheet.place(self._path(name)): name for name in files}
        self.version = 0  # it grows with every change
        if not self.sheet.rows:
            notes.keep("classes", [])
        self._find_columns()
        self.sheet.write({})  # to find out now whether it can be written
        self._load()

    def refresh(self) -> None:
        """Take in what other programs have written."""
        if self.sheet.refresh():
            stamp, self.sheet.stamp = self.sheet.stamp, None  # a sheet that is refused is read again next time
            self._find_columns()
            self.sheet.stamp = self.sheet.stamp or stamp
            self._load()

    def labelled(self) -> int:
        """Count the images that have a label."""
        return sum(bool(answer.marks) for answer in self.answers.values())

    def counts(self) -> dict[str, int]:
        """Count the images of each class, in the order of the classes."""
        found = Counter(name for answer in self.answers.values() for name, has in answer.marks.items() if has)
        return {name: found[name] for name in self.classes}

    def apply(self, changes: list[Change]) -> list[str]:
        """Write the changes, and return the images that are left as they are because someone else has answered."""
        self.refresh()
        current = {change.name: self.answers.get(change.name, Answer()) for change in changes}
        wanted = [change for change in changes if change.now != current[change.name]]  # a repeat is harmless
        free = [change for change in wanted if current[change.name] in (change.was, Answer())]
        # A class may have been renamed while the sender was cut off. It comes back, so that no label is lost.
        for name in dict.fromkeys(name for change in free for name in change.now.marks):
            if name not in self.classes:
                self.add_class(name)
        cells: dict[Cell, str] = {}
        for change in free:
            texts = self._cells(change.now.marks) | {PICKED: change.now.picked}
            cells |= {(self._path(change.name), column): text for column, text in texts.items()}
        if cells:
            self.sheet.write(cells)
            self._update(change.name for change in free)
        return [change.name for change in wanted if change not in free]

    def add_class(self, name: str) -> None:
        """Make a class."""
        self._change_class(None, self._checked(name))
        self._load()

    def rename_class(self, old: str, new: str) -> None:
        """Give a class another name, in every row."""
        require(old in self.classes, f"There is no class {old!r} any more.")
        self._change_class(old, self._checked(new, old))
        self._load()

    def remove_class(self, name: str) -> None:
        """Remove a class that no row has."""
        require(name in self.classes, f"There is no class {name!r} any more.")
        used = any(self._marks(path).get(name) for path in self.sheet.paths())
        require(not used, f"Some images are labelled {name!r}. Give them another class first.")
        self._change_class(name, None)
        self._load()

    @abstractmethod
    def label_columns(self) -> list[str]:
        """Return the columns that hold the labels."""

    @abstractmethod
    def _find_columns(self) -> None: ...

    @abstractmethod
    def _classes(self) -> list[str]: ...

    @abstractmethod
    def _marks(self, path: str) -> dict[str, bool]: ...

    @abstractmethod
    def _cells(self, marks: dict[str, bool]) -> dict[str, str]: ...

    @abstractmethod
    def _change_class(self, old: str | None, new: str | None) -> None: ...

    def _path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, name))

    def _load(self) -> None:
        self.classes = self._classes()
        self.answers: dict[str, Answer] = {}
        self._update(name for path in self.sheet.paths() if (name := self.names.get(self.sheet.place(path))))

    def _update(self, names: Iterable[str]) -> None:
        for name in names:
            marks = self._marks(self._path(name))
            picked = self.sheet.get(self._path(name), PICKED)
            if marks:
                self.answers[name] = Answer(marks, "at random" if picked == RANDOM else "")
            elif picked == SKIPPED:
                self.answers[name] = Answer({}, "skipped")
            else:
                self.answers.pop(name, None)
        self.version += 1

    def _checked(self, name: str, old: str | None = None) -> str:
        """Return a class's name as it is written, or refuse one that `--train` would not read as that class."""
        name = unicodedata.normalize("NFC", " ".join(name.split()))
        is_plain = 0 < len(name) <= LONGEST_NAME and not {*map(unicodedata.category, name)} & {"Cc", "Cs"}
        require(is_plain, f"A class needs a name of 1 to {LONGEST_NAME} characters.")
        misread = NO_LABEL.fullmatch(name) or SEVERAL.match(name) or names_a_file(name)
        require(not misread, f"In a sheet, {name!r} would not be read as a class. Choose another name.")
        for other in self.classes:
            require(other == old or spelling(other) != spelling(name), f"There is a class {other!r} already.")
        return name


class OneClass(Record):
    """Each image has one class. The sheet cannot hold the classes' order, or an empty class, so the notes do."""

    task = "classify"

    def label_columns(self) -> list[str]:
        return [self.column]

    def _find_columns(self) -> None:
        sheet = self.sheet
        self.column = next(iter(self.hints.label_columns), "label")
        if len({*sheet.columns} - {PICKED}) == 1:  # nothing but paths
            sheet.change_column(None, self.column)
        places = find_columns(sheet.path, sheet.columns, list(enumerate(sheet.rows, 2)), self.hints).labels
        require(len(places) == 1, f"{sheet.path} has a column for each label. Add --task multilabel.")
        self.column = sheet.columns[places[0]]

    def _classes(self) -> list[str]:
        found = (name for path in self.sheet.paths() for name in self._marks(path))
        return list(dict.fromkeys([*(self.notes.get("classes") or ()), *found]))

    def _marks(self, path: str) -> dict[str, bool]:
        label = self.sheet.get(path, self.column)
        return {label: True} if label and label != self.hints.unlabelled and not NO_LABEL.fullmatch(label) else {}

    def _cells(self, marks: dict[str, bool]) -> dict[str, str]:
        require(list(marks.values()) in ([], [True]), "An image has one class here. For more, use --task multilabel.")
        return {self.column: "".join(marks)}

    def _change_class(self, old: str | None, new: str | None) -> None:
        if old and new:
            self.sheet.write({(path, self.column): new for path in self.sheet.paths() if old in self._marks(path)})
        classes = [new if name == old else name for name in self.classes] if old else [*self.classes, new]
        self.notes.keep("classes", list(filter(None, classes)))


class SeveralLabels(Record):
    """Each class has a column of 0 and 1. Images that were labelled before a class was made are blank there."""

    task = "multilabel"

    def label_columns(self) -> list[str]:
        return self.classes

    def _find_columns(self) -> None:
        """With --label-column, the classes are those columns and any made here. Otherwise all of 0 and 1 are."""
        sheet = self.sheet
        made = self.notes.get("classes") or ()
        named = self.hints.label_columns and [*self.hints.label_columns, *made]
        cells = {
            name: {cell_at(row, place).strip() for row in sheet.rows} - {""}
            for place, name in enumerate(sheet.columns)
            if place != sheet.path_place and not self._is_reserved(name) and (not named or name in named)
        }
        strays = {name: sorted(cell for cell in found if mark(cell) is None) for name, found in cells.items()}
        for name in (name for name in cells if strays[name] and (named or name in made)):
            raise UserError(f"The column {name} of {sheet.path} holds {strays[name][0]!r}. Make it 0, 1 or blank.")
        marked = [name for name in cells if not strays[name]]
        # Beside columns that have marks, a blank one is the user's own, such as one for remarks.
        takes_blank = named or not any(cells[name] for name in marked)
        self.columns = [name for name in marked if cells[name] or takes_blank or name in made]

    def _is_reserved(self, name: str) -> bool:
        return bool(ASIDE.fullmatch(key(name))) or key(name) in (PICKED, key(self.hints.group_column or "group"))

    def _classes(self) -> list[str]:
        return self.columns

    def _marks(self, path: str) -> dict[str, bool]:
        return {name: bool(mark(cell)) for name in self.classes if (cell := self.sheet.get(path, name))}

    def _cells(self, marks: dict[str, bool]) -> dict[str, str]:
        return {name: str(int(marks[name])) if name in marks else "" for name in self.classes}

    def _change_class(self, old: str | None, new: str | None) -> None:
        if new:
            taken = {key(name) for name in self.sheet.columns if name != old}
            is_free = key(new) not in taken and not self._is_reserved(new)
            require(is_free, f"A column named {new!r} means something else in a sheet. Choose another name.")
            self.notes.keep("classes", [*(self.notes.get("classes") or ()), new])
        self.sheet.change_column(old, new)
        self._find_columns()


RECORDS: dict[str, type[Record]] = {kind.task: kind for kind in (OneClass, SeveralLabels)}
