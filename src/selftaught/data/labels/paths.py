"""This module finds the files that the rows of a sheet name."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from selftaught.console import say
from selftaught.data.files import file_finder, folded, scan, visible_folders
from selftaught.data.labels.layouts import MASK_FOLDER, splits_named
from selftaught.data.parts import VIDEO_SUFFIXES, file_of
from selftaught.errors import UserError

UPLOADED = re.compile(r"(?:.*/data/|/?)upload/\d+/(?:[0-9a-f]{8}-)?(.+)")  # Label Studio puts a code before the name
SERVED = re.compile(r".*/data/local-files/\?d=(.+)")  # as Label Studio names a file that it did not copy
URL = re.compile(r"\w{2,}://")
ABSOLUTE = re.compile(r"/|\w:/|~/")


def locate(
    sheet: Path, rows: list[tuple[int, str]], images: str | Path | None, for_test: bool
) -> tuple[Path, list[str]]:
    """Return a folder, and for each (row number, path) the name of its image from there.

    Paths start at the sheet if they all can. If not, each must be the end of one image's path, in the first place
    that has them all.
    """
    beside = list(map(file_finder(sheet.parent), (name for _, name in rows)))
    missing = [row for row, found in zip(rows, beside, strict=True) if found is None]
    if not missing:
        return sheet.parent, list(filter(None, beside))
    files = [file_of(name) for _, name in rows]
    tails = _tails(files)
    folder = _image_folder(images)
    # Where most paths do start at the sheet, the others are mistakes, and a namesake elsewhere is another image.
    for roots in _places(sheet, folder, for_test) if 2 * len(missing) > len(rows) else ():
        index = _Index(roots)
        matches = [index.matches(tail) for tail in tails]
        lacking = [row for row, found in zip(rows, matches, strict=True) if not found]
        if not lacking:
            root, names = _relative(_choose(sheet, rows, matches, roots), roots)
            say(f"The images that {sheet} names are in {root}: {rows[0][1]} is {names[0]}.")
            parts = (name[len(file) :] for (_, name), file in zip(rows, files, strict=True))
            return root, [name + part for name, part in zip(names, parts, strict=True)]
        missing = min(missing, lacking, key=len)
    number, name = missing[0]
    where = f"the sheet's folder or {folder}" if folder else "the sheet's folder, or the one that --images names"
    others = f" Rows without a file: {len(missing):,} of {len(rows):,}." * (len(missing) > 1)
    raise UserError(f"{sheet}, row {number}: there is no file {name!r}.{others} Paths start at {where}.")


def _image_folder(images: str | Path | None) -> Path | None:
    """Return the folder that a command's IMAGES is, or lies in. Shards and URLs have none."""
    path = Path(images).expanduser() if images else None
    if path is None or not os.path.exists(path):  # noqa: PTH110 - a Path's may raise
        return None
    return path if path.is_dir() else path.parent


def _places(sheet: Path, images: Path | None, for_test: bool) -> Iterator[list[Path]]:
    """Yield the sets of folders to search, the likeliest first."""
    splits = splits_named(sheet.stem)
    if not (images and splits & splits_named(images.name)):  # test.csv speaks of test/, even if train/ has such names
        yield [folder for folder in visible_folders(sheet.parent) if splits & splits_named(folder.name)]
    if images and not for_test:
        yield [images]
    # Test images need not be among IMAGES, so a namesake there does not settle it.
    yield [images, sheet.parent] if images and for_test else [sheet.parent]


def _tails(files: list[str]) -> list[str]:
    """Return how each file's path must end. Paths from another machine keep the last folder that they all share."""
    paths = [_plain(file) for file in files]
    absolute = [path.split("/")[:-1] for path in paths if ABSOLUTE.match(path)]
    shared = takewhile(lambda folders: len(set(folders)) == 1, zip(*absolute, strict=False))
    dropped = max(1, len(list(shared)) - 1)
    return [path.split("/", dropped)[-1] if ABSOLUTE.match(path) else path for path in paths]


def _plain(file: str) -> str:
    path = file.replace("\\", "/")
    if tool := UPLOADED.fullmatch(path) or SERVED.fullmatch(path):
        path = unquote(tool[1])
    elif URL.match(path):
        path = "/" + unquote(URL.sub("", path).partition("?")[0]).lstrip("/")
    return re.sub(r"^(\.\./)+", "", posixpath.normpath(path))


class _Index:
    """This finds the images below some folders by how their paths end, with or without the file's ending."""

    def __init__(self, roots: list[Path]) -> None:
        self.by_name: dict[str, dict[str, str]] = defaultdict(dict)  # each file, with its path as it is compared
        for root in roots:
            start = root.resolve().as_posix().rstrip("/")
            for name in scan(root, VIDEO_SUFFIXES):
                file = f"{start}/{file_of(name)}"
                whole = _loose(file)
                for form in (posixpath.splitext(whole)[0], whole):
                    self.by_name[form.rpartition("/")[2]][file] = form

    def matches(self, tail: str) -> list[tuple[str, str]]:
        """Return each file whose path ends in `tail`, after the folder in which that tail starts."""
        end = "/" + _loose(tail)
        named = self.by_name.get(end.rpartition("/")[2], {})
        found = [(form.removesuffix(end), file) for file, form in named.items() if form.endswith(end)]
        return [match for match in found if match[1].endswith(f"/{tail}")] or found


def _loose(path: str) -> str:
    """Return a path as it is compared. An upload turns the spaces of a name into underscores."""
    return folded(path).replace(" ", "_")


def _choose(
    sheet: Path, rows: list[tuple[int, str]], matches: list[list[tuple[str, str]]], roots: list[Path]
) -> list[str]:
    """Return each row's file. Where a row fits several, one folder must stand out as the start of all the paths."""
    starts = set.intersection(*({start for start, _ in found} for found in matches))
    starts = {start for start in starts if not MASK_FOLDER.fullmatch(posixpath.basename(start))}
    splits = splits_named(sheet.stem)
    starts = {start for start in starts if splits & splits_named(posixpath.basename(start))} or starts
    if len(roots) == 1:
        starts = starts & {_loose(roots[0].resolve().as_posix())} or starts
    chosen = []
    for (number, name), found in zip(rows, matches, strict=True):
        files = sorted(file for start, file in found if start in starts or not starts)
        if len(files) > 1:
            raise UserError(
                f"{sheet}, row {number}: {name!r} may be {files[0]} or {files[1]}. "
                "Write each path in full, from the sheet's folder, or move the sheet to where its paths start."
            )
        chosen.append(files[0])
    return chosen


def _relative(files: list[str], roots: list[Path]) -> tuple[Path, list[str]]:
    """Return the first of the `roots` that holds all the files, with their names from there."""
    for root in roots:
        start = root.resolve().as_posix().rstrip("/") + "/"
        if all(file.startswith(start) for file in files):
            return root, [file.removeprefix(start) for file in files]
    return roots[0], files
