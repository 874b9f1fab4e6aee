"""This module tells which columns of a sheet hold the path, the label and the group."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from selftaught.data.files import ARRAYS, SUFFIXES, folded
from selftaught.data.labels.cells import Row
from selftaught.data.labels.hints import Hints
from selftaught.data.labels.names import spelling
from selftaught.data.parts import VIDEO_SUFFIXES, file_of
from selftaught.errors import UserError, require

# Names are compared as `key` spells them. Where a sheet has several of the plain ones, the earliest here wins.
PLAIN_PATHS = ("path", "file", "filename", "filepath", "image")
PATH_NAMES = (
    *PLAIN_PATHS,
    *(stem + end for end in ("path", "filename", "file", "name", "", "id") for stem in ("image", "img")),
    *("fname", "fileid", "idcode", "id"),
)
PLAIN_LABELS = ("label", "class", "category")
LABEL_NAMES = (*PLAIN_LABELS, "labels", "labelname", "classname", "classlabel", "classid", "target", "choice")
SOURCES = (  # of images, the widest first
    *("group", "patient", "subject", "participant", "person", "animal", "case", "study", "specimen", "lesion"),
    *("slide", "series", "scan", "scene", "video"),
)
GROUP_NAMES = tuple(
    source + end
    for source in SOURCES
    for end in ("", "id", "uid", "instanceuid", "no", "nr", "number", "name")
    if end or source not in ("person", "animal", "scan", "study")  # alone, these more often describe the picture
)
CORRECTION = re.compile("correct|true|truth|actual|fixed|revised|newlabel")
ASIDE = re.compile("|id|index|unnamed0|split|(note|remark|comment)s?")  # columns that are never a class
MARKS = {"0": False, "1": True, "false": False, "true": True, "": False}


class NoLabelColumn(UserError):
    """The sheet has no column that is plainly its labels."""


@dataclass(frozen=True)
class Columns:
    """This holds the places of a sheet's columns."""

    path: int
    labels: list[int]  # one column of names, or a column of 0 and 1 for each class
    group: int | None


def key(name: str) -> str:
    """Return a column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", folded(name))


def names_a_file(cell: str) -> bool:
    """Tell whether a cell ends as the name of an image does."""
    return file_of(cell).lower().endswith((*SUFFIXES, ARRAYS, *VIDEO_SUFFIXES))


def cell_at(cells: list[str], place: int | None) -> str:
    """Return a cell, which is blank if the row ends before it or there is no such column."""
    return cells[place] if place is not None and place < len(cells) else ""


@lru_cache(maxsize=64)
def mark(cell: str) -> bool | None:
    """Return whether a cell under a class says 1 or 0, in any spelling, or None if it says something else."""
    return MARKS.get(spelling(cell))


def find_columns(
    sheet: Path, header: list[str], rows: list[Row], hints: Hints, fits: Callable[[str], bool] | None = None
) -> Columns:
    """Return the columns that the user names, or else those that their names and cells point to.

    Where no name points to the labels, they are the columns whose every cell `fits`, or else one column for each class.
    """
    names = _Names(sheet, header)
    path = names.given(hints.path_column, "--path-column") if hints.path_column else _path_column(names, rows)
    labels = [names.given(name, "--label-column") for name in hints.label_columns] or _label_column(names)
    if hints.ungrouped:
        group = None
    elif hints.group_column:
        group = names.given(hints.group_column, "--group-column")
    else:
        group = names.first(GROUP_NAMES, but=(path, *labels))
        if not labels and group is not None and all(mark(cell_at(cells, group)) is not None for _, cells in rows):
            group = None  # among columns of 0 and 1, lesion or slide is a class
    require(path not in labels, f"In {sheet}, {header[path]} cannot be both the path and the label. {names.listed}")
    others = [
        place for place, name in enumerate(names.keys) if not ASIDE.fullmatch(name) and place not in (path, group)
    ]
    labels = labels or (_fitting_columns(names, rows, others, fits) if fits else _one_hot_columns(names, rows, others))
    return Columns(path, list(dict.fromkeys(labels)), group)


class _Names:
    """This looks up columns in a header."""

    def __init__(self, sheet: Path, header: list[str]) -> None:
        self.sheet = sheet
        self.header = header
        self.keys = [key(name) for name in header]
        self.listed = f"Its columns are: {', '.join(filter(None, header[:30]))}."

    def first(self, wanted: Sequence[str], but: Sequence[int | None] = ()) -> int | None:
        """Return the place of the earliest of the `wanted` names that the header has."""
        for name in wanted:
            places = [place for place, found in enumerate(self.keys) if found == name and place not in but]
            # A column named label wins over one named label? or #label.
            places = [place for place in places if self.header[place].lower() == name] or places
            require(len(places) < 2, f"{self.sheet} has two columns named {name}. Rename one.")
            if places:
                return places[0]
        return None

    def given(self, name: str, flag: str) -> int:
        """Return the place of the column that a flag names."""
        place = self.header.index(name) if self.header.count(name) == 1 else self.first([key(name)])
        if place is None:
            raise UserError(f"{self.sheet} has no column {name!r}, which {flag} names. {self.listed}")
        return place


def _path_column(names: _Names, rows: list[Row]) -> int:
    first_row = rows[0][1][: len(names.header)] if rows else []
    with_files = [place for place, cell in enumerate(first_row) if names_a_file(cell)]
    place = names.first(PLAIN_PATHS)
    if place is None:
        place = with_files[0] if len(with_files) == 1 else names.first(PATH_NAMES)
    # An id is often just the row's number, so it cannot settle which of several columns of files is meant.
    if place is None or (with_files and names.keys[place] == "id" and place not in with_files):
        raise NoLabelColumn(f"Name the column of paths in {names.sheet} with --path-column. {names.listed}")
    return place


def _label_column(names: _Names) -> list[int]:
    plain = names.first(PLAIN_LABELS)
    if plain is None:
        places = [place for place, name in enumerate(names.keys) if name in LABEL_NAMES]
    elif "confidence" in names.keys:  # these are predictions, so the user's own word may stand beside them
        places = [plain, *(place for place, name in enumerate(names.keys) if CORRECTION.search(name))]
    else:
        places = [plain]
    rivals = " and ".join(names.header[place] for place in places)
    require(len(places) < 2, f"In {names.sheet}, {rivals} may each be the label. Name one with --label-column.")
    return places


def _fitting_columns(names: _Names, rows: list[Row], others: list[int], fits: Callable[[str], bool]) -> list[int]:
    filled = {place: [cell for _, cells in rows if (cell := cell_at(cells, place))] for place in others}
    places = [place for place, cells in filled.items() if cells and all(map(fits, cells))]
    if not places and len(others) != 1:  # what is wrong with a lone column is better said of its cell
        raise NoLabelColumn(f"Name the column to learn in {names.sheet} with --label-column. {names.listed}")
    return places or others


def _one_hot_columns(names: _Names, rows: list[Row], places: list[int]) -> list[int]:
    """Return all these columns, if each mostly holds 0 and 1. The odd other cell is refused with its row later."""
    unmarked = (sum(mark(cell_at(cells, place)) is None for _, cells in rows) for place in places)
    if len(places) < 2 or any(4 * count > len(rows) for count in unmarked):
        raise NoLabelColumn(
            f"{names.sheet} needs the columns path and label, but has no label. {names.listed} "
            "If one of them holds the classes, name it with --label-column."
        )
    return places
