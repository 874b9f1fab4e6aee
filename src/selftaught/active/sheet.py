"""A CSV file whose cells are changed in place, while other programs may change it too."""

import csv
import io
import json
import os
import shutil
import time
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from selftaught.atomic import replacing
from selftaught.data.labels.columns import PATH_NAMES, cell_at, key
from selftaught.data.parts import file_of
from selftaught.data.tables import escape, unescape
from selftaught.errors import UserError, require

Cell = tuple[str, str]  # a row's path, and a column's name
Step = dict[Cell, tuple[str | None, str | None]]  # each cell before and after one write; None if it had no row
SETTLING = 0.25  # seconds for which another program must have left the file alone
BOM = "\ufeff"


class Sheet:
    """A sheet keeps all that it is not asked to change: other rows and columns, their order, and the separator.

    Its paths start at its own folder, unless those that it already has start at `images`. `log` keeps the
    journal of its writes across restarts.
    """

    def __init__(self, path: Path, images: Path, path_column: str | None, log: Path) -> None:
        self.path = path
        self.path_column = path_column
        self.start = path.parent.resolve()
        self.log = log
        self.journal = _read_log(log)
        self.added: set[str] = set()  # the places of the rows that were made here
        self.restored = 0  # rows that other programs' saves have left out
        self._read()
        some = [file_of(path) for path in self.paths()[:50]]
        starts = [start for start in (self.start, images.resolve()) if any((start / path).exists() for path in some)]
        advice = "Write them from the sheet's folder, or choose a new --out."
        require(starts or not some, f"The paths in {path}, such as {some[:1]}, lead to no files. {advice}")
        self.start = starts[0] if starts else self.start
        self._index()
        self._restore()

    def paths(self) -> list[str]:
        """Return the path in each row that has one."""
        return [path for row in self.rows if (path := _text(cell_at(row, self.path_place)))]

    def place(self, path: str) -> str:
        """Return a form of a row's path that is equal for all ways of writing it."""
        folder, _, name = path.replace("\\", "/").rpartition("/")
        return unicodedata.normalize("NFC", f"{_real_folder(self.start, folder)}/{name}")

    def get(self, path: str, column: str) -> str | None:
        """Return a cell's text, or None if there is no such row. Of repeated rows, one that is filled in counts."""
        place = self.columns.index(column) if column in self.columns else None
        cells = [_text(cell_at(row, place)) for row in self.by_place.get(self.place(path), ())]
        return max(cells, key=bool, default=None)

    def write(self, cells: dict[Cell, str]) -> None:
        """Change these cells, with new rows and columns as needed. They are on disk when this returns."""
        before = {cell: self.get(*cell) for cell in cells}
        self._set(cells)
        self._save()
        self.journal.append({cell: (old, self.get(*cell)) for cell, old in before.items() if old != self.get(*cell)})
        self._write_log(self.journal[-1:], "a")

    def change_column(self, old: str | None, new: str | None) -> None:
        """Rename a column. Without `old` this adds one, and without `new` it deletes one."""
        if old is None:
            self._column(str(new))
        elif new is None:
            place = self.columns.index(old)
            for row in (self.header, *self.rows):
                del row[place : place + 1]
        else:
            self.header[self.columns.index(old)] = escape(new)
        self._index()
        self._save()
        renamed = {old: new}
        self.journal = [
            {(path, name): values for (path, column), values in step.items() if (name := renamed.get(column, column))}
            for step in self.journal
        ]
        self._write_log(self.journal, "w")

    def refresh(self) -> bool:
        """Read the file again if another program has written it, and tell whether that was so.

        A spreadsheet saves the copy that it opened, which may be old. What was written here since then is put back.
        """
        if self.stamp == (stamp := _stamp(self.path)):
            return False
        time.sleep(SETTLING)
        while stamp != (stamp := _stamp(self.path)):  # it may be in the middle of saving
            time.sleep(SETTLING)
        self._read()
        self._restore()
        return True

    def _restore(self) -> None:
        """Put back the writes that an old copy lacks. A file that is gone or emptied means a new start."""
        if not self.rows and not (self.stamp and self.columns[1:]):
            self.journal = []
            self._write_log([], "w")
        if lost := self._lost():
            self.restored += len({path for path, _ in lost})
            self._set(lost)
            self._save()

    def _write_log(self, steps: list[Step], mode: str) -> None:
        """Where the log cannot be written, the journal lasts as long as the process."""
        with suppress(OSError), self.log.open(mode) as file:
            file.writelines(f"\n{json.dumps(list(step.items()))}" for step in steps)

    def _lost(self) -> dict[Cell, str]:
        """Find the earlier version that the file is most like, and return the later writes that it did not touch."""
        likeness, best, since = 0, 0, len(self.journal)
        for number, step in reversed(list(enumerate(self.journal))):
            likeness += sum((self.get(*cell) == old) - (self.get(*cell) == new) for cell, (old, new) in step.items())
            if likeness > best:
                best, since = likeness, number
        later = [item for step in self.journal[since:] for item in step.items()]
        first = {cell: old or "" for cell, (old, _) in reversed(later)}
        last = {cell: new or "" for cell, (_, new) in later}
        return {cell: new for cell, new in last.items() if (self.get(*cell) or "") == first[cell] != new}

    def _read(self) -> None:
        self.stamp: tuple[int, ...] | None = None  # so that a file that cannot be read is tried again, never written
        stamp = _stamp(self.path)
        try:
            text = self.path.read_bytes().decode() if stamp else ""
            self.bom = BOM * text.startswith(BOM)
            self.separator = max(",;\t", key=text.partition("\n")[0].count)
            lines = io.StringIO(text.removeprefix(BOM), newline="")
            rows = list(csv.reader(lines, delimiter=self.separator, strict=True, skipinitialspace=True))
        except (UnicodeDecodeError, csv.Error) as error:
            raise UserError(f"Cannot read {self.path} ({error}). In a spreadsheet, save it as 'CSV UTF-8'.") from None
        self.header, *self.rows = rows if any(map(any, rows)) else [[self.path_column or "path"]]
        self._index()
        self.stamp = stamp

    def _index(self) -> None:
        self.columns = list(map(_text, self.header))
        keys = list(map(key, self.columns))
        wanted = [key(self.path_column)] if self.path_column else PATH_NAMES
        places = [keys.index(name) for name in wanted if name in keys]
        require(places, f"The first row of {self.path} must name a column of paths: path, or that of --path-column.")
        self.path_place = places[0]
        self.by_place: dict[str, list[list[str]]] = {}
        for row in self.rows:
            self.by_place.setdefault(self.place(_text(cell_at(row, self.path_place))), []).append(row)

    def _column(self, name: str) -> int:
        """Return a column's place. A new one goes beyond every cell, since some may have no heading."""
        if name not in self.columns:
            self.header += [""] * (max(map(len, self.rows), default=0) - len(self.header)) + [escape(name)]
            self.columns = list(map(_text, self.header))
        return self.columns.index(name)

    def _set(self, cells: dict[Cell, str]) -> None:
        for (path, column), text in cells.items():
            number = self._column(column)
            if (place := self.place(path)) not in self.by_place:
                self.rows.append([""] * self.path_place + [escape(path)])
                self.by_place[place] = [self.rows[-1]]
                self.added.add(place)
            for row in self.by_place[place]:
                row += [""] * (len(self.header) - len(row))
                row[number] = escape(text)
        for place in self.added & {self.place(path) for path, _ in cells}:
            if sum(map(bool, self.by_place[place][0])) == 1:  # only its path is left, as after an undo
                self.rows.remove(self.by_place.pop(place)[0])

    def _save(self) -> None:
        self.stamp = None  # if this fails, what is in memory is read again
        target = self.path.resolve()  # a link stays a link
        with replacing(target) as partial:
            with partial.open("w", newline="", encoding="utf-8") as file:
                file.write(self.bom)
                padded = (row + [""] * (len(self.header) - len(row)) for row in (self.header, *self.rows))
                csv.writer(file, delimiter=self.separator).writerows(padded)
            if target.exists():
                shutil.copymode(target, partial)
            stamp = _stamp(partial)
        self.stamp = stamp


def _read_log(log: Path) -> list[Step]:
    steps = []
    with suppress(OSError):
        for line in log.read_bytes().splitlines():
            with suppress(ValueError):  # a kill has cut it short
                steps.append({(path, column): (old, new) for (path, column), (old, new) in json.loads(line)})
    return steps


def _text(cell: str) -> str:
    return unicodedata.normalize("NFC", unescape(cell.strip()))


def _stamp(path: Path) -> tuple[int, ...]:
    """Return numbers that change with every write, or none if there is no file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(maxsize=2**16)
def _real_folder(start: Path, folder: str) -> str:
    return os.path.realpath(start / folder)
