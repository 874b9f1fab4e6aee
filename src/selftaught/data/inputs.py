"""This module takes images and labels as Python code holds them, and gives the files that every reader expects."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from selftaught.atomic import PARTIAL
from selftaught.data.cache import LOCK, root_for
from selftaught.data.clips import find_frames
from selftaught.data.files import LISTED, Files, Skipped
from selftaught.data.formats import memory
from selftaught.data.labels import frames
from selftaught.data.parts import file_of
from selftaught.data.store import VERSION
from selftaught.errors import UserError, require, writing

ImagePaths = str | Path | Files | Iterable[Any] | memory.Held  # the items are paths, PIL images, arrays or tensors
Item = str | memory.Held
FORMS = "Give a folder, a list of paths, PIL images, arrays or tensors, a batch of them, or a DataFrame of paths."


class _Scratch(type(Path())):  # type: ignore[misc]
    """Unlike a plain path, this takes a weak reference. So a folder can last as long as the answers that name it."""


class _HeldFiles(Files):
    """These files hold the pixels that Python code gave. An error names the item, since the user has seen no file."""

    def cannot_use(self, item: Skipped) -> UserError:
        place = list(self).index(item.path)
        return UserError(memory.with_fix(f"Cannot use item {place} of the images: {item.reason}."))


def as_files(images: ImagePaths) -> Files:
    """Return the files that `images` stands for, in its order. Pixels go to a temporary folder."""
    if isinstance(images, Files):
        return images
    if isinstance(images, str | Path):
        return find_frames(images)
    items = items_of(images)
    paths = [item for item in items if isinstance(item, str)]
    if len(paths) == len(items):
        return Files.of(Path(), paths)
    folder = _Scratch(tempfile.mkdtemp(prefix="selftaught-"))
    weakref.finalize(folder, shutil.rmtree, str(folder), ignore_errors=True)
    with writing(folder, "Make room there, or set TMPDIR to another folder."):
        return _HeldFiles.of(folder, _written(items, folder))


def items_of(images: Any, path_column: str | None = None) -> list[Item]:
    """Return a path or the pixels for each image, with batches taken apart."""
    if memory.is_pixels(images):
        images = memory.unbatched(images)
    elif table := frames.as_table(images):
        column = frames.image_column(table, path_column)
        require(column, f"None of these columns holds images or their paths: {', '.join(table)}. Give that column.")
        images = table[str(column)]
    elif isinstance(images, Mapping):  # from names to pixels, or from paths to labels
        images = images.values() if any(map(memory.is_pixels, images.values())) else images.keys()
    require(isinstance(images, Iterable), f"The images cannot be given as {type(images).__name__}. {FORMS}")
    items: list[Item] = []
    for place, item in enumerate(images):
        if isinstance(item, str | os.PathLike):
            items.append(os.fspath(item))
        elif memory.is_pixels(item):
            items += map(memory.held, item if getattr(item, "ndim", 2) == 4 else [item])
        else:
            fix = "Give the images without their labels." if isinstance(item, tuple | list) else FORMS
            raise UserError(f"Item {place} of the images is {type(item).__name__}, not a path or an image. {fix}")
    require(items, "The list of images is empty.")
    return items


def is_copy(path: str) -> bool:
    """Tell whether `Arguments` wrote this path, which then means nothing to the user."""
    return bool(re.search(r"/\d+-[0-9a-f]{24}/given(/|$)", Path(path).as_posix()))


class Arguments(ExitStack):
    """This writes one command's data to the cache, and keeps it there until the command ends.

    A path follows from the content alone. So the same data resumes the same run, and shares its decoded images.
    """

    def __init__(self, path_column: str | None) -> None:
        super().__init__()
        self.path_column = path_column
        self.given: list[str] = []  # the file of each of the command's own images, if they came as data
        self.folders: set[Path] = set()  # that it has written to

    def images(self, images: Any, own: bool) -> Path:
        """Return a folder of these images, or a list of their files. Labels may refer to the command's `own`."""
        items = items_of(images, self.path_column)
        paths = self._paths(items)
        if own:
            self.given = paths
        if not any(isinstance(item, str) for item in items):
            return Path(paths[0]).parent
        for path in paths:
            require(Path(file_of(path)).is_file(), f"There is no file {path}. A list of images names files.")
        # The names start at a shared folder, as a scan's do, so that outputs that take them stay within --out.
        root = os.path.commonpath([Path(path).parent for path in paths])
        listed = [root, *(Path(path).relative_to(root).as_posix() for path in paths)]
        return self._file(b"\0".join(map(os.fsencode, listed)), LISTED)

    def labels(self, labels: Any, name: str) -> Path:
        """Return a sheet of the labels in the argument `name`."""
        table = frames.label_table(labels, name, self.given, self.path_column)
        folder = None
        if column := frames.image_column(table, self.path_column):
            cells = table.pop(column)
            if any(map(memory.is_pixels, cells)):
                paths = self._paths(items_of(cells))
            else:  # paths that do not start here are left for the reader to find among the images
                paths = [str(frames.plain(cell) or "") for cell in cells]
                found = sum(Path(file_of(path)).expanduser().is_file() for path in paths)
                paths = [path and _in_full(path) for path in paths] if 2 * found > len(paths) else paths
            require(len(paths) == len(cells), f"A row of {name} holds a batch. Give each image a row of its own.")
            parents = {Path(path).parent for path in paths}
            if len(parents) == 1 and (parent := parents.pop()) in self.folders:  # beside them, names stay short
                folder, paths = parent, [Path(path).name for path in paths]
            table[self.path_column or "path"] = paths
        rows = (dict(zip(table, map(frames.plain, row), strict=True)) for row in zip(*table.values(), strict=True))
        return self._file("".join(f"{json.dumps(row, default=str)}\n" for row in rows).encode(), ".jsonl", folder)

    def _paths(self, items: list[Item]) -> list[str]:
        """Return each item's file, and write those that are pixels."""
        if all(isinstance(item, str) for item in items):
            return _written(items, Path())
        digests = (b"path" if isinstance(item, str) else memory.digest_of(item) for item in items)
        folder = self._folder(b"".join(digests))
        with writing(folder, "Make room there, or set SELFTAUGHT_CACHE to another folder."):
            return [str(folder / name) for name in _written(items, folder)]

    def _file(self, content: bytes, ending: str, folder: Path | None = None) -> Path:
        path = (folder or self._folder(content)) / f"{hashlib.sha256(content).hexdigest()[:12]}{ending}"
        partial = path.with_name(f"{PARTIAL}{os.urandom(8).hex()}")  # several workers may write it at once
        with writing(path):
            partial.write_bytes(content)
            return partial.replace(path)

    def _folder(self, content: bytes) -> Path:
        root = root_for(VERSION, f"given {hashlib.sha256(content).hexdigest()}").absolute()
        with writing(root, "Make room there, or set SELFTAUGHT_CACHE to another folder."):
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
            with suppress(Timeout):  # the cap spares a locked folder, whoever holds the lock
                self.enter_context(FileLock(root / LOCK).acquire(timeout=0))
            os.utime(root)
            (root / "given").mkdir(exist_ok=True)
        self.folders.add(root / "given")
        return root / "given"


def _written(items: list[Item], folder: Path) -> list[str]:
    """Return each item's name as seen from `folder`, where the pixels are written. A path is given in full."""
    return [
        _in_full(item) if isinstance(item, str) else memory.write_once(item, folder, n) for n, item in enumerate(items)
    ]


def _in_full(path: str) -> str:
    whole = Path(path).expanduser().absolute()
    return str(whole.parent.resolve() / whole.name if ".." in whole.parts else whole)
