"""This module finds the table in a file of labels: its header, below any titles, and the rows that follow."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from selftaught.data.labels.cells import JSON_LINES, WORKBOOKS, Row, json_rows, text_rows, workbook_rows
from selftaught.data.labels.columns import LABEL_NAMES, PATH_NAMES, NoLabelColumn, key, names_a_file
from selftaught.data.labels.hints import Hints
from selftaught.errors import require

TITLE_ROWS = 20  # at most, above the header
Start = tuple[list[str], int]  # the header, which is empty if there is none, and how many rows precede the data


@dataclass(frozen=True)
class Table:
    """This holds the columns' names as typed, and the rows of data."""

    header: list[str]
    rows: list[Row]


def read_table(path: Path, hints: Hints) -> Table:
    """Return the table in a sheet. One of two columns without a header gets the header path, label."""
    ending = path.suffix.lower()
    advice = "For boxes in COCO's format, use finetune --task detect. For classes, give a CSV, .xlsx or .jsonl file."
    require(ending != ".json", f"{path} is JSON, not a sheet of classes. {advice}")
    if ending in JSON_LINES:
        (_, header), *rows = json_rows(path)
        return Table(header, rows)
    table = _in_workbook(path, hints) if ending in WORKBOOKS else _in_text(path, hints)
    if table is None:
        raise NoLabelColumn(
            f"{path} needs a header row with the columns path and label, and optionally group. "
            "If yours have other names, give --path-column and --label-column."
        )
    return table


def _in_workbook(path: Path, hints: Hints) -> Table | None:
    sheets = workbook_rows(path)
    for rule in RULES:
        starts = {name: start for name, rows in sheets.items() if (start := rule(_top(rows), hints))}
        require(len(starts) < 2, f"{path} has labels on the worksheets {', '.join(starts)}. Save one on its own.")
        for name, start in starts.items():
            return _table(path, sheets[name], start)
    return None


def _in_text(path: Path, hints: Hints) -> Table | None:
    for separators in (",;\t", " "):  # spaces come last, since titles have them too
        for rule in RULES:
            for separator in separators:
                if start := rule(_top(text_rows(path, separator)), hints):
                    return _table(path, text_rows(path, separator), start)
    return None


def _top(rows: Iterable[Row]) -> list[list[str]]:
    return [cells for _, cells in islice(rows, TITLE_ROWS)]


def _table(path: Path, rows: Iterable[Row], start: Start) -> Table:
    header, skipped = start
    # Sheets that were joined end to end repeat their header.
    data = [(number, cells) for number, cells in islice(rows, skipped, None) if any(cells) and cells != header]
    if not header:
        number, first = data[0]
        plain = names_a_file(first[0]) and not any(first[2:])
        require(plain, f"{path} has no header, and row {number} is not just a path and a label. Name the columns.")
    return Table(header or ["path", "label"], data)


def _by_both_names(top: list[list[str]], hints: Hints) -> Start | None:
    """Find the row that names a column of paths and a column of labels."""
    paths = {key(hints.path_column)} if hints.path_column else set(PATH_NAMES)
    labels = set(map(key, hints.label_columns)) or set(LABEL_NAMES)
    for number, cells in enumerate(top, 1):
        keys = set(map(key, cells))
        if keys & paths and keys & labels:
            return cells, number
    return None


def _by_first_file(top: list[list[str]], hints: Hints) -> Start | None:
    """Find the first row that names a file. The header is above it, and has several cells, as a title has not."""
    start: Start | None = None
    for number, cells in enumerate(top):
        if len(cells) > 1 and any(map(names_a_file, cells)):
            return _by_path_name(top[:number], hints) or start or ([], number)
        if sum(map(bool, cells)) > 1:
            start = cells, number + 1
    return None


def _by_path_name(top: list[list[str]], hints: Hints) -> Start | None:
    """Find the row that names a column of paths, beside columns of any other names."""
    paths = {*PATH_NAMES, key(hints.path_column or "path")}
    for number, cells in enumerate(top, 1):
        if sum(map(bool, cells)) > 1 and paths & set(map(key, cells)):
            return cells, number
    return None


RULES: tuple[Callable[[list[list[str]], Hints], Start | None], ...] = (_by_both_names, _by_first_file, _by_path_name)
