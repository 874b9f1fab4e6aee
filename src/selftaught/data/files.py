"""Finding image files."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path, PurePosixPath

import numpy as np

from selftaught.data.parts import file_of
from selftaught.errors import UserError, require

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".bmp", ".gif"),
    *(".webp", ".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".heic", ".heif", ".dcm", ".dicom"),
)
ARRAYS = ".npy"  # beside pictures, these are more likely masks or embeddings


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class Files:
    """Paths relative to `root`, held as one array of bytes so that millions stay small."""

    root: Path
    names: np.ndarray
    skipped: list[Skipped] = field(default_factory=list)  # found, but of no use

    @classmethod
    def of(cls, root: Path, names: Iterable[str], skipped: Iterable[Skipped] = ()) -> "Files":
        return cls(root, np.array([os.fsencode(name) for name in names], dtype="S"), list(skipped))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return map(os.fsdecode, self.names)

    def name(self, row: int) -> str:
        return os.fsdecode(self.names[row])

    def take(self, rows: np.ndarray) -> "Files":
        return Files(self.root, self.names[rows], self.skipped)

    def sample(self, count: int) -> "Files":
        return self.take(np.sort(sample_rows(len(self), count)))

    def stamp(self) -> str:
        """Changes when a file is added, removed, renamed, written to or made readable."""
        digest = hashlib.sha256(os.fsencode(self.root.resolve()) + self.names.tobytes())
        for name, _ in groupby(map(file_of, self)):
            status = os.stat(os.path.join(self.root, name))  # noqa: PTH116, PTH118 - a Path each doubles the time
            digest.update(b"%d %d %d," % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return digest.hexdigest()

    def hashes(self) -> Iterator[str]:
        """Of each file's bytes; empty if it cannot be read."""
        for name in self:
            try:
                yield hashlib.sha256((self.root / name).read_bytes()).hexdigest()[:12]
            except OSError:
                yield ""

    def none_readable(self, skipped: list[Skipped]) -> UserError:
        examples = "; ".join(f"{item.path}: {item.reason}" for item in skipped[:3])
        return UserError(f"None of the {len(skipped)} image files in {self.root} can be used ({examples}).")


def stem(name: str) -> str:
    """The path without its extension."""
    return str(PurePosixPath(name).with_suffix(""))


def sample_rows(total: int, count: int) -> np.ndarray:
    """A fixed random choice of up to `count` rows, in random order."""
    return np.random.default_rng(0).choice(total, min(total, count), replace=False)


def find_images(path: str | Path, also: tuple[str, ...] = ()) -> Files:
    """The visible image files below a folder, and those that end in `also`, sorted; or one file."""
    root = Path(path).expanduser()
    require(root.exists(), f"{root} does not exist. Give the path of a folder of images.")
    if root.is_file():
        return Files.of(root.parent, [root.name])
    skipped: list[Skipped] = []
    suffixes = (*SUFFIXES, ARRAYS, *also)
    names = sorted(_walk(root, "", frozenset(), skipped, suffixes))
    files = Files.of(root, [name for name in names if not name.lower().endswith(ARRAYS)] or names, skipped)
    if skipped and not len(files):
        raise files.none_readable(skipped)
    require(len(files), f"There are no images in {root} or below it. Image files end in {', '.join(suffixes)}.")
    return files


def _walk(
    folder: Path, prefix: str, above: frozenset[Path], skipped: list[Skipped], suffixes: tuple[str, ...]
) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return
    try:
        entries = os.scandir(folder)
    except OSError as error:
        skipped.append(Skipped(prefix or ".", str(error.strerror)))
        return
    with entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            broken = entry.is_symlink() and not Path(entry).exists()
            if not broken and entry.is_dir():
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", above | {real}, skipped, suffixes)
            elif entry.name.lower().endswith(suffixes):
                if not broken and entry.is_file():
                    yield prefix + entry.name
                else:
                    skipped.append(Skipped(prefix + entry.name, "a broken link, or not a regular file"))
