"""This module turns a file of labels into rows of text: delimited text, a workbook, or JSON lines."""

import csv
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from selftaught.errors import UserError, require

Row = tuple[int, list[str]]  # its number, as an editor shows it, and its cells

WORKBOOKS = (".xlsx", ".xlsm", ".xls")
JSON_LINES = (".jsonl", ".ndjson")
MAX_LINE = 2**20  # characters, in case the file is some huge other one


def text_rows(path: Path, separator: str) -> Iterator[Row]:
    """Yield the rows of a text file whose cells have this separator between them."""
    reader = csv.reader(_lines(path), delimiter=separator, skipinitialspace=True)
    try:
        for number, cells in enumerate(reader, 1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise UserError(f"Cannot read {path} as CSV ({error}). Look for a quote that is not closed.") from None


def workbook_rows(path: Path) -> dict[str, list[Row]]:
    """Return the rows of each worksheet, by its name."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=True) for name in book.sheet_names}
    except CalamineError as error:
        raise UserError(f"Cannot read {path} as a workbook ({error}). Save it again, or as 'CSV UTF-8'.") from None
    return {name: _worksheet_rows(sheet) for name, sheet in sheets.items()}


def _worksheet_rows(sheet: Any) -> list[Row]:
    """Return a worksheet's rows. A cell that is merged over several rows, as a patient's often is, counts in each."""
    rows = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return list(enumerate(rows, 1))


def json_rows(path: Path) -> list[Row]:
    """Return a header of all the keys in a file of JSON lines, and then a row for each line."""
    records = {}
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            records[number] = json.loads(line)
        except ValueError as error:
            raise UserError(f"{path}, row {number} is not JSON ({error}). Write one object on each line.") from None
        require(isinstance(records[number], dict), f"{path}, row {number} is no object. Write one on each line.")
    require(records, f"{path} is empty. Write an object with a path and a label on each line.")
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [(number, [_text(record.get(key)) for key in keys]) for number, record in records.items()]
    return [(0, keys), *rows]


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from iter(partial(file.readline, MAX_LINE), "")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not a UTF-8 text file. In a spreadsheet, save it as 'CSV UTF-8'.") from None


def _text(value: Any) -> str:
    """Return a typed cell as it would stand in a CSV."""
    if value is None or value == []:
        return ""
    if isinstance(value, list) and len(value) == 1:
        return _text(value[0])
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and value.is_integer():  # a workbook has no other kind of number
        return str(int(value))
    return str(value).strip()
