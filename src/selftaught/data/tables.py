"""This module writes CSV cells that stay text in a spreadsheet, and reads them back as they were typed."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from selftaught.atomic import replacing

FORMULA = re.compile(r"'*[=+\-@\t\r]")
NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def escape(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if FORMULA.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell) else cell


def unescape(cell: str) -> str:
    """Remove the apostrophe that `escape` added."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table in one atomic step, with its text escaped."""
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([escape(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
