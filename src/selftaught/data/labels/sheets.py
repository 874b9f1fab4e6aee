"""This module reads labels from a sheet, which has a row for each image."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from selftaught.console import say
from selftaught.data.files import Files
from selftaught.data.labels.cells import Row
from selftaught.data.labels.columns import Columns, cell_at, find_columns, key, mark, names_a_file
from selftaught.data.labels.header import Table, read_table
from selftaught.data.labels.hints import NO_GROUPS, Hints
from selftaught.data.labels.listing import Listing
from selftaught.data.labels.names import DOUBTFUL, NO_LABEL, placeholders
from selftaught.data.labels.paths import locate
from selftaught.data.tables import unescape
from selftaught.errors import UserError, require

ROBOFLOW = "_classes.csv"
SEVERAL = re.compile(r"""\[\s*[{"'\[]|\{\s*["']|\[\d+(, \d+)+\]$""")  # as a list or an object starts


class Entry(NamedTuple):
    """An entry is one row of a sheet, as text."""

    name: str
    label: str
    group: str
    row: int


def read_sheet(sheet: Path, classes: Sequence[str] | None, hints: Hints) -> Listing:
    """Return the labelled rows, in the order of their files' names."""
    table = read_table(sheet, hints)
    columns = find_columns(sheet, table.header, table.rows, hints)
    entries, inferred = read_entries(sheet, table, columns, hints, partial(_class, sheet, table.header, columns.labels))
    unlabelled = placeholders(sheet, [entry.label for entry in entries], classes, hints.unlabelled, typed=True)
    entries = [entry for entry in entries if entry.label and entry.label not in unlabelled]
    require(entries, f"{sheet} has no labels yet. Fill in its label column.")
    if all(names_a_file(entry.label) for entry in entries):
        raise UserError(
            f"The labels in {sheet} are files, such as {entries[0].label}. For masks, use finetune --task segment, "
            "with a folder that holds images/ and masks/. For classes, name their column with --label-column."
        )
    return listing_of(sheet, entries, inferred, hints, is_test=classes is not None)


def listing_of(sheet: Path, entries: list[Entry], inferred: bool, hints: Hints, is_test: bool) -> Listing:
    """Find the entries' files, and list each once, in the order of their names."""
    root, names = locate(sheet, [(entry.row, entry.name) for entry in entries], hints.images, is_test)
    by_file: dict[str, Entry] = {}
    for entry, name in zip(entries, names, strict=True):
        first = by_file.setdefault(os.path.realpath(root / name), entry._replace(name=name))
        if first.label != entry.label:
            problem = f"{entry.name!r} is {first.label!r} and {entry.label!r}"
            raise UserError(f"{sheet}, rows {first.row} and {entry.row}: {problem}. Keep one.")
    kept, labels, groups, _ = zip(*sorted(by_file.values()), strict=True)
    return Listing(Files.of(root, kept), list(labels), list(groups), inferred)


def read_entries(
    sheet: Path, table: Table, columns: Columns, hints: Hints, label_of: Callable[[Row], str]
) -> tuple[list[Entry], bool]:
    """Return the sheet's rows, and whether their groups are from a column that only sounds like one of groups."""
    entries = [_entry(sheet, table.header, columns, row, label_of(row)) for row in table.rows]
    if columns.group is None or hints.group_column or key(table.header[columns.group]) == "group":
        return entries, False
    say(
        f"The column {table.header[columns.group]} of {sheet} is the group: its images stay on one side of every "
        f"split. --group-column takes another column, or {NO_GROUPS}."
    )
    unknown = {
        group for group in {entry.group for entry in entries} if NO_LABEL.fullmatch(group) or DOUBTFUL.fullmatch(group)
    }
    return [entry._replace(group="") if entry.group in unknown else entry for entry in entries], True


def _class(sheet: Path, header: list[str], places: list[int], row: Row) -> str:
    return _marked_class(sheet, header, places, *row) if len(places) > 1 else unescape(cell_at(row[1], places[0]))


def _entry(sheet: Path, header: list[str], columns: Columns, row: Row, label: str) -> Entry:
    number, cells = row
    name = unescape(cell_at(cells, columns.path))
    group = unescape(cell_at(cells, columns.group))
    if "\n" in label + group or "\r" in label + group:
        raise UserError(f"{sheet}, row {number}: a cell runs over several lines. Join them, or close its quotes.")
    if label and any(cells[len(header) :]):
        raise UserError(
            f"{sheet}, row {number} has more cells than there are columns. Name every column in a header, "
            "and put quotes around a cell that holds the separator."
        )
    if SEVERAL.match(label):
        raise UserError(f"{sheet}, row {number}: {label[:60]} is a list or a shape. Give each image one class.")
    return Entry(name, label, group, number)


def _marked_class(sheet: Path, header: list[str], places: list[int], number: int, cells: list[str]) -> str:
    """Return the class whose column holds this row's 1."""
    marks = {place: mark(cell_at(cells, place)) for place in places}
    for place in (place for place, found in marks.items() if found is None):
        raise UserError(f"{sheet}, row {number} has {cells[place]!r} under {header[place]}. Write 0 or 1 there.")
    marked = [header[place] for place, found in marks.items() if found]
    if len(marked) == 1:
        return marked[0]
    # Roboflow writes only zeros for an image without a label. Elsewhere, they may mean a class that has no column.
    if not marked and (sheet.name == ROBOFLOW or not any(cell_at(cells, place) for place in places)):
        return ""
    raise UserError(
        f"{sheet}, row {number} has a 1 under {' and '.join(marked) or 'no class'}. Give each image one class, "
        "or name the one column to learn with --label-column. For several labels an image, use fit --task multilabel."
    )
