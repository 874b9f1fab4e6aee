"""This module reads a sheet whose labels are values: a column of 0 and 1 for each label, or a column of numbers."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from selftaught.data.labels.cells import Row
from selftaught.data.labels.classes import Labels
from selftaught.data.labels.columns import MARKS, cell_at, find_columns
from selftaught.data.labels.groups import complete_groups
from selftaught.data.labels.header import read_table
from selftaught.data.labels.hints import Hints
from selftaught.data.labels.names import NO_LABEL, spelling
from selftaught.data.labels.sheets import listing_of, read_entries
from selftaught.data.tables import unescape
from selftaught.errors import UserError, require

UNKNOWN = re.compile(r"|n/?a|null|-+|\?+|todo|tbd", re.IGNORECASE)
DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
LARGEST = 1e30  # the network works in float32
BINS = 4  # that numbers are sorted into, so that each fold gets low and high ones


@dataclass(frozen=True)
class Values(Labels):
    """This holds image files, each with a value under each of the columns that `classes` names.

    `targets` sorts the images into a few kinds, so that folds and samples can hold some of each.
    """

    exclusive = False  # two readings of one picture are averaged
    values: np.ndarray = field(kw_only=True)  # (N, columns), with NaN for what is not known

    def take(self, rows: np.ndarray) -> Self:
        return replace(super().take(rows), values=self.values[rows])

    def content(self) -> list:
        return self.values.tolist()

    def require_learnable(self) -> None:
        """Refuse these labels if a column holds one value throughout."""
        advice = "Label images that differ in it, or choose other columns with --label-column."
        for name, column in zip(self.classes, self.values.T, strict=True):
            found = np.unique(column[~np.isnan(column)])
            held = f"is {found[0]:g} for every" if len(found) else "is blank for every"
            require(len(found) > 1, f"{name} {held} usable image, so there is nothing to learn. {advice}")


class Cells(NamedTuple):
    """This says what the cells of a task's columns hold."""

    task: str
    parse: Callable[[str], float | None]  # None for a cell that holds something else
    advice: str  # for such a cell
    kinds: Callable[[np.ndarray], np.ndarray]  # from values to the `targets` of `Values`


def read_values(source: str | Path, names: Sequence[str] | None, hints: Hints, cells: Cells) -> Values:
    """Read the rows that have any known value. Test labels take the `names` of the training labels' columns."""
    sheet = Path(source).expanduser()
    require(sheet.is_file(), f"{sheet} is not a file. Give a sheet with a column of paths. {cells.advice}")
    is_test = names is not None
    hints = replace(hints, label_column=names or hints.label_column)
    table = read_table(sheet, hints)

    def parse(cell: str) -> float | None:
        cell = unescape(cell)
        is_unknown = cell == hints.unlabelled or UNKNOWN.fullmatch(cell) or NO_LABEL.fullmatch(cell)
        return math.nan if is_unknown else cells.parse(cell)

    def label_of(row: Row) -> str:
        values = {place: parse(cell_at(row[1], place)) for place in columns.labels}
        for place in (place for place, value in values.items() if value is None):
            raise UserError(f"{sheet}, row {row[0]} has {row[1][place]!r} under {table.header[place]}. {cells.advice}")
        return "" if np.isnan(list(values.values())).all() else " ".join(map(str, values.values()))  # type: ignore[arg-type]

    columns = find_columns(sheet, table.header, table.rows, hints, lambda cell: parse(cell) is not None)
    names = tuple(names or (table.header[place] for place in columns.labels))
    entries, inferred = read_entries(sheet, table, columns, hints, label_of)
    _require_plain_commas(sheet, [cell_at(row, place) for _, row in table.rows for place in columns.labels])
    entries = [entry for entry in entries if entry.label]
    require(entries, f"{sheet} has no labels yet. Fill in {', '.join(names)}.")
    listing = listing_of(sheet, entries, inferred, hints, is_test)
    values = np.array([label.split() for label in listing.labels], dtype=float)
    groups = [unicodedata.normalize("NFC", group) for group in listing.groups]
    groups = groups if hints.ungrouped else complete_groups(sheet, listing.files, groups)
    kinds = np.unique(cells.kinds(values), return_inverse=True)[1]
    return Values(listing.files, names, kinds, np.array(groups, dtype=str), inferred, task=cells.task, values=values)


def _require_plain_commas(sheet: Path, cells: list[str]) -> None:
    """Refuse 1,250 unless another cell, such as 0,5, shows that the comma is a decimal one."""
    commas = [cell for cell in cells if "," in cell]
    if commas and all(map(THOUSANDS.fullmatch, commas)):
        raise UserError(
            f"In {sheet}, the comma of {commas[0]} may mark thousands or decimals. Drop it, or use a point."
        )


def _mark(cell: str) -> float | None:
    found = (MARKS | {"yes": True, "no": False}).get(spelling(cell))
    return None if found is None else float(found)


def _number(cell: str) -> float | None:
    number = float(cell.replace(",", ".")) if DECIMAL.fullmatch(cell) else math.inf
    return number if abs(number) < LARGEST else None


def _rarest_label(values: np.ndarray) -> np.ndarray:
    present = values == 1  # (N, labels)
    return np.where(present.any(1), (present / present.sum(0).clip(1)).argmax(1), -1)


def _bin(values: np.ndarray) -> np.ndarray:
    """Sort numbers by their middle rank, so that many equal ones, such as zeros, get a bin to themselves."""
    ordered = np.sort(values[:, 0])
    ranks = (np.searchsorted(ordered, values[:, 0]) + np.searchsorted(ordered, values[:, 0], "right")) / 2
    return (BINS * ranks / len(values)).astype(int)


MARKED = Cells(
    "multilabel", _mark, "Give each label a column of 1, 0, or a blank where it is not known.", _rarest_label
)
NUMBERS = Cells("regress", _number, "--task regress needs numbers: write grades as 0, 1, 2 and so on, in order.", _bin)
